"""A timeout for request headers, which uvicorn does not provide."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol


def build_protocol_class(header_timeout: float) -> type[asyncio.Protocol]:
    """Return a uvicorn HTTP protocol that waits at most `header_timeout` seconds for headers.

    The timer starts when a connection opens, or with the first byte after a response.
    """

    class HeaderTimeoutProtocol(H11Protocol):
        _timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._start_timer()

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            if self.cycle is not None and not self.cycle.response_complete:
                self._cancel_timer()
            else:
                self._start_timer()

        def connection_lost(self, exc: Exception | None) -> None:
            self._cancel_timer()
            super().connection_lost(exc)

        def _start_timer(self) -> None:
            if self._timer is None:
                self._timer = self.loop.call_later(header_timeout, self.transport.close)

        def _cancel_timer(self) -> None:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None

    return HeaderTimeoutProtocol
