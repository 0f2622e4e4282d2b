"""Keys, headers, query parameters and extra body fields."""

import pytest

from judge_serve import InputError, Judge
from tests.fake_apis import API_KEY, ErrorReply, FakeApi
from tests.fakes import RUBRICS
from tests.serve.engines.api.helpers import (
    ITEMS,
    get_labels,
)


def test_missing_key_is_reported_on_load(api, provider, monkeypatch):
    monkeypatch.delenv(f"{provider.upper()}_API_KEY")
    with pytest.raises(InputError, match=f"{provider.upper()}_API_KEY"):
        Judge.load(f"{provider}:m")


def test_third_party_gets_a_key_only_through_key_env(api, provider, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", API_KEY)
    monkeypatch.setenv(
        f"{provider.upper()}_CUSTOM_HEADERS", f"X-Own: {API_KEY}\nauthorization: {API_KEY}"
    )
    get_labels(api.write_endpoint_file(tmp_path, provider), ITEMS[:1])
    get_labels(api.write_endpoint_file(tmp_path, provider, key_env="OPENAI_API_KEY"), ITEMS[:1])
    assert API_KEY not in str(api.requests[0].headers)
    assert api.requests[1].headers["authorization"] == f"Bearer {API_KEY}"


def test_loopback_server_bypasses_the_proxy(api, provider, monkeypatch):
    with FakeApi() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert get_labels(f"{provider}:m", ITEMS[:1]) == ["pass"]
    assert len(api.requests) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"key_env": API_KEY},
        {"api_key": API_KEY},
        {"headers": {"Authorization": API_KEY}},
        {"headers": {"x-api-key": API_KEY}},
        {"query": {"key": API_KEY}},
        {"extra_body": {"api_key": API_KEY}},
        {"extra_body": {"routes": [{"credentials": {"value": API_KEY}}]}},
        {"base_url": f"http://127.0.0.1/v1?api-version=1&key={API_KEY}"},
        {"base_url": f"http://me:{API_KEY}@127.0.0.1/v1"},
    ],
)
def test_key_in_the_file_is_rejected_and_not_echoed(api, tmp_path, settings):
    with pytest.raises(InputError) as raised:
        Judge.load(api.write_endpoint_file(tmp_path, **settings))
    assert API_KEY not in str(raised.value)


def test_headers_query_and_extra_body_are_sent_without_saving_secrets(
    api, provider, tmp_path, monkeypatch
):
    monkeypatch.setenv("GATEWAY_TOKEN", "gateway-secret")
    spec = api.write_endpoint_file(
        tmp_path,
        provider,
        headers={"X-Team": "search", "Gateway-Auth": "Bearer ${GATEWAY_TOKEN}"},
        query={"region": "eu"},
        extra_body={"options": {"thinking": False, "top_k": 5, "tag": "7"}, "store": None},
    )
    api.respond = lambda _: {"explanation": "gateway-secret", "verdict": "pass"}
    with Judge.load(spec, RUBRICS) as judge:
        assert judge.judge_batch(ITEMS[:1], "after")[0].feedback == "[key]"
        assert {"headers", "query", "extra_body"} <= judge.identity.keys()
        assert "gateway-secret" not in str(judge.identity)
    (request,) = api.requests
    assert request.headers["x-team"] == "search" and api.urls[0].endswith("?region=eu")
    assert request.headers["gateway-auth"] == "Bearer gateway-secret"
    assert request.body["options"] == {"thinking": False, "top_k": 5, "tag": "7"}
    assert "store" not in request.body
    monkeypatch.delenv("GATEWAY_TOKEN")
    with pytest.raises(InputError, match="GATEWAY_TOKEN"):
        Judge.load(spec)


def test_extra_body_expands_secrets_and_enters_the_identity_as_a_hash(
    api, provider, tmp_path, monkeypatch
):
    monkeypatch.setenv("ROUTE_KEY", "route-secret")
    extra_body = {"routes": [{"api_key": "${ROUTE_KEY}"}], "eos_token": "internal-value"}
    spec = api.write_endpoint_file(tmp_path, provider, extra_body=extra_body)
    get_labels(spec, ITEMS[:1])
    assert api.requests[0].body["routes"] == [{"api_key": "route-secret"}]
    identity = str(Judge.load(spec).identity)
    assert "route-secret" not in identity and "internal-value" not in identity


def test_azure_url_sends_api_version_and_the_api_key_header(api, tmp_path):
    url = f"{api.url}/v1?api-version=2024-10-21"
    spec = api.write_endpoint_file(tmp_path, base_url=url, key_env="OPENAI_API_KEY")
    assert get_labels(spec, ITEMS[:1]) == ["pass"]
    assert api.urls == ["/v1/chat/completions?api-version=2024-10-21"]
    headers = api.requests[0].headers
    assert headers["api-key"] == API_KEY and "authorization" not in headers


@pytest.mark.parametrize("settings", [{}, {"headers": {"x-token": "${OPENAI_API_KEY}"}}])
def test_redirect_to_another_server_gets_no_credentials(api, provider, tmp_path, settings):
    with FakeApi() as other:
        route = "/v1/chat/completions" if provider == "openai" else "/v1/messages"
        api.respond = lambda _: ErrorReply(307, headers={"location": other.url + route})
        spec = api.write_endpoint_file(tmp_path, provider, key_env="OPENAI_API_KEY", **settings)
        get_labels(spec, ITEMS[:1])
    assert API_KEY in str(api.requests) and API_KEY not in str(other.requests)


def test_extra_body_cannot_bypass_the_output_limit(api, tmp_path):
    with pytest.raises(InputError, match="max_output_tokens"):
        Judge.load(api.write_endpoint_file(tmp_path, extra_body={"max_tokens": 10**6}))
