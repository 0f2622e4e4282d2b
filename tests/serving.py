"""A real server on a free loopback port, for the duration of a `with` block."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

from judge_serve.server import Server, ServerLimits
from tests.fakes import make_function_judge


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.005)


def score_by_keyword(request):
    """Favor the first label if the first response contains "good", else the last label."""
    label_count = len(request.item.rubric.labels)
    other_probs = [0.1 / (label_count - 1)] * (label_count - 1)
    return [0.9, *other_probs] if "good" in request.item.responses[0] else [*other_probs, 0.9]


@contextmanager
def run_server(judges=None, *, ready=True, **limits):
    """Yield an HTTP client with the server's `url`, its `stop` and the future of its `run`."""
    server = Server(
        judges or make_function_judge(score_by_keyword), port=0, limits=ServerLimits(**limits)
    )
    client = httpx.Client(base_url=server.url, trust_env=False, verify=False, timeout=30)
    with ThreadPoolExecutor(1) as pool, client:
        client.url, client.run, client.stop = server.url, pool.submit(server.run), server.stop
        try:
            if ready:
                wait_until(lambda: client.get("/ready").is_success)
            yield client
        finally:
            server.stop()
