"""Server lifecycle: HTTP runs in a background thread, the judges in the calling thread."""

import logging
import re
import signal
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from threading import Thread, current_thread, main_thread

import uvicorn

from judge_core.errors import InputError
from judge_serve.judges.base import Judge
from judge_serve.judges.ensemble import close_judges, iter_leaf_judges
from judge_serve.network import API_KEY_ENV_VAR, get_api_key, is_loopback
from judge_serve.server.app import build_app
from judge_serve.server.connection import build_protocol_class
from judge_serve.server.limits import ServerLimits
from judge_serve.server.metrics import ServerMetrics
from judge_serve.server.scheduler import BatchScheduler
from judge_serve.server.service import JudgeService

logger = logging.getLogger(__name__)

BACKLOG = 2048
SHUTDOWN_TIMEOUT_SECONDS = 30
KEEP_ALIVE_SECONDS = 75
"""Longer than the idle timeout of common clients and load balancers, so that they close first."""


def serve(
    judges: Judge | Mapping[str, Judge],
    host: str = "127.0.0.1",
    port: int = 8000,
    limits: ServerLimits | None = None,
) -> None:
    """Serve judges over HTTP until interrupted.

    Args:
        judges: One judge, which is named `judge`, or judges by name.
        host: The address to bind. Any but loopback requires a key in JUDGESMITH_API_KEY.
        port: The port to bind. 0 selects a free port.
        limits: Bounds on request sizes and queue length.
    """
    Server(judges, host, port, limits).run()


class Server:
    """An HTTP server that binds its port on construction. The arguments are those of `serve`."""

    def __init__(
        self,
        judges: Judge | Mapping[str, Judge],
        host: str = "127.0.0.1",
        port: int = 8000,
        limits: ServerLimits | None = None,
    ) -> None:
        api_key, limits = get_api_key(), limits or ServerLimits()
        if api_key is None and not is_loopback(host):
            raise InputError(
                f"Listening on {host!r} allows remote connections. "
                f"Set an API key in {API_KEY_ENV_VAR}, or listen on 127.0.0.1."
            )
        self.judges = {"judge": judges} if isinstance(judges, Judge) else dict(judges)
        for name in self.judges:
            if not re.fullmatch(r"\w[\w.-]*", name):
                raise InputError(f"Judge name {name!r} may only have letters, digits, _ . and -.")
        self._scheduler = BatchScheduler(self.judges, limits.max_queued_items, ServerMetrics())
        config = uvicorn.Config(
            build_app(JudgeService(self._scheduler, limits), api_key),
            http=build_protocol_class(limits.header_timeout),
            log_level="warning",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        self._http_server = uvicorn.Server(config)
        self._socket = _bind_socket(host, port)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}"

    def run(self) -> None:
        """Load the judges and serve until `stop`. Raises EngineError if an engine dies."""
        thread = Thread(target=self._serve_http, name="http", daemon=True)
        thread.start()
        try:
            logger.info(f"Listening on {self.url}")
            self._start_judges()
            with self._handle_sigterm():
                logger.info(f"Ready. Try it at {self.url}/ and read the API at {self.url}/docs")
                self._scheduler.run()
        finally:
            self._scheduler.stop()
            self.stop()
            close_judges(self.judges.values())
            thread.join()

    def stop(self) -> None:
        """Stop accepting requests. `run` returns once those in progress are complete."""
        self._http_server.should_exit = True

    def _start_judges(self) -> None:
        if len(leaf_judges := list(iter_leaf_judges(self.judges.values()))) > 1:
            from judge_serve.judges.local import share_base_models

            share_base_models(leaf_judges)
        for judge in self.judges.values():
            judge.start()

    def _serve_http(self) -> None:
        try:
            self._http_server.run([self._socket])
        finally:
            self._socket.close()
            self._scheduler.stop()

    @contextmanager
    def _handle_sigterm(self) -> Iterator[None]:
        if current_thread() is not main_thread():
            yield
            return
        previous_handler = signal.signal(signal.SIGTERM, lambda *_: self.stop())
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous_handler)


def _bind_socket(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    address = "127.0.0.1" if host.lower() == "localhost" else host
    try:
        listener = socket.create_server((address, port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host."
        ) from error
    # Inherited by connections. Otherwise each keep-alive response waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
