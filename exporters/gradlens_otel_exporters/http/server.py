"""uvicorn on a background thread, leaving the user's logging, signals and event loop alone."""

import asyncio
import contextlib
import math
import socket
import ssl
import time

import uvicorn
from starlette.types import ASGIApp

from gradlens_otel.guard import Guard
from gradlens_otel_exporters.http import limits
from gradlens_otel_exporters.http.sockets import MAX_CONNECTIONS, keep_from_children
from gradlens_otel_exporters.outputs.threads import held_back, joined, started

DRAIN_SECONDS = 1.0
ACCEPTS_AT_ONCE = 8  # few enough that a new connection is answered before later ones can push it out

_LOGGERS = ("uvicorn.error", "uvicorn.access", "asyncio")


class _Config(uvicorn.Config):
    def configure_logging(self) -> None:
        """uvicorn's version closes the user's log handlers and changes global loggers."""


class _Server(uvicorn.Server):
    """Sleeps until it is told to stop, where uvicorn's polls ten times a second, and then stops at once."""

    def __init__(self, config: uvicorn.Config, tls: ssl.SSLContext | None) -> None:
        super().__init__(config)
        self.stopping = asyncio.Event()
        self._tls = tls

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.servers = []
        for listener in sockets or []:
            server = await asyncio.get_running_loop().create_server(
                lambda: limits.ImpatientProtocol(self.config, self.server_state, {}),
                sock=listener,
                backlog=ACCEPTS_AT_ONCE,
                ssl=self._tls,
                ssl_handshake_timeout=limits.REQUEST_SECONDS if self._tls else None,
            )
            listener.listen(MAX_CONNECTIONS)  # asyncio uses `backlog` for the kernel's queue too
            self.servers.append(server)
        self.started = True

    async def main_loop(self) -> None:
        await self.stopping.wait()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        connections = self.server_state.connections
        for connection in list(connections):
            connection.shutdown()  # lets a response in progress finish
        deadline = time.monotonic() + DRAIN_SECONDS
        while connections and time.monotonic() < deadline:
            await asyncio.sleep(0.002)
        for connection in list(connections):
            connection.transport.abort()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, asyncio.sleep(0), return_exceptions=True)


class BackgroundServer:
    """Serves `app` on a socket that already listens, and takes that socket over."""

    def __init__(
        self,
        app: ASGIApp,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
        guard: Guard,
        paced: limits.PacedSelector | None = None,
    ) -> None:
        self._listener = listener
        self._guard = guard
        config = _Config(
            app,
            http="h11",
            ws="none",
            lifespan="off",
            interface="asgi3",
            workers=1,  # or it reads WEB_CONCURRENCY
            proxy_headers=False,
            h11_max_incomplete_event_size=limits.MAX_HEAD_BYTES,
        )
        config.load()  # imports here, since a fork during an import on another thread can hang the child
        self._server = _Server(config, tls)
        self._selector = paced or limits.PacedSelector()
        if paced is None:
            self._selector.released.set()
        self._loop = asyncio.SelectorEventLoop(self._selector)
        for name in ("_ssock", "_csock"):  # the pair by which other threads wake the loop
            if waker := getattr(self._loop, name, None):
                keep_from_children(waker)
        self._thread = started(guard, self._run)

    def stop(self, deadline: float = math.inf) -> None:
        self._selector.released.set()
        with contextlib.suppress(RuntimeError):  # the loop has closed already
            self._loop.call_soon_threadsafe(self._server.stopping.set)
        joined(self._thread, min(deadline, time.monotonic() + DRAIN_SECONDS + 1))

    def _run(self) -> None:
        try:
            with held_back(_LOGGERS):
                self._loop.run_until_complete(self._server.serve([self._listener]))
        except (Exception, SystemExit) as error:
            self._guard.count(error)
            self._guard.status.unavailable("errors", "the endpoint has stopped, and training goes on.")
        finally:
            self._listener.close()
            self._loop.close()
