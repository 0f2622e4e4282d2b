import pytest

from tests.fake_apis import FakeApi


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setattr("judge_serve.engines.api.client.INITIAL_BACKOFF_SECONDS", 0.002)
    monkeypatch.setattr("judge_serve.engines.api.batches.INITIAL_POLL_SECONDS", 0.01)
    with FakeApi() as server:
        server.patch_environment(monkeypatch)
        yield server


@pytest.fixture(params=["openai", "anthropic"])
def provider(request):
    return request.param
