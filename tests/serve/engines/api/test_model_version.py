"""Verdicts of different model versions are not mixed."""

import pytest

from judge_serve import EngineError
from tests.fake_apis import ErrorReply
from tests.serve.engines.api.helpers import (
    get_labels,
)


def test_cached_verdicts_are_reused_only_for_the_same_version(api, provider, caplog):
    api.model_version = "m-1"
    for _ in range(2):
        assert get_labels(f"{provider}:m", cache=True) == ["pass"] * 13
    assert (len(api.requests), len(api.pings)) == (13, 1)
    api.model_version, api.respond = "m-2", lambda _: "fail"
    assert get_labels(f"{provider}:m", cache=True) == ["fail"] * 13
    assert caplog.text.count("Not reusing verdicts of m-1") == 1


def test_pinned_version_needs_no_call(api):
    api.model_version = "m-1"
    for _ in range(2):
        get_labels("openai:m-1", cache=True)
    assert (len(api.requests), len(api.pings)) == (13, 0)


def test_cache_is_used_with_a_warning_if_the_version_cannot_be_checked(api, caplog):
    get_labels("openai:m", cache=True)
    api.respond_to_ping = lambda _: ErrorReply(503)
    assert get_labels("openai:m", cache=True) == ["pass"] * 13
    assert caplog.text.count("Assuming that the model version is still m-dated") == 1


def test_version_change_during_a_run_stops_it_unless_allowed(api, tmp_path):
    def build_reply(request):
        api.model_version = "m-1" if "question 0" in request.prompt else "m-2"
        return "pass"

    api.respond = build_reply
    with pytest.raises(EngineError, match="changed from m-1 to m-2"):
        get_labels("openai:m")
    assert get_labels(api.write_endpoint_file(tmp_path, allow_mixed_versions=True)) == ["pass"] * 13
