"""The HTTP server's lifecycle under uvicorn: bind, start, serve, drain and exit."""

import asyncio
import contextlib
import functools
import os
import resource
import signal
import socket
import sys
from collections.abc import Iterator
from typing import Any

import uvicorn

from engine_wire.errors import StartupError
from engine_wire.system.processes import importing

from ..async_engine import AsyncEngine
from ..models.hub import close_hub_session
from ..telemetry.log import log
from .app import create_app
from .config import ServerConfig
from .connections import WatchedConnection

_BACKLOG = 2048
_RESERVED_DESCRIPTORS = 64
_GIL_SWITCH_S = 0.001  # the event loop waits this long for a busy thread, after every system call
_FLUSH_TIMEOUT_S = 2  # for the last events to reach their readers


class _Listener(socket.socket):
    def accept(self) -> tuple[socket.socket, Any]:
        """Reserve the highest file descriptors. A recovery needs some, and libzmq aborts if it gets none."""
        connection, address = super().accept()
        if connection.fileno() >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _RESERVED_DESCRIPTORS:
            connection.close()
            raise ConnectionAbortedError
        return connection, address


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to `serve`. uvicorn would close the port, and /health must respond during the drain."""
        yield


async def serve(engine: AsyncEngine, config: ServerConfig) -> None:
    """Serve until SIGTERM or SIGINT, then drain; a second signal stops at once. Raise if the engine fails for good."""
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))  # each connection takes one
    sys.setswitchinterval(_GIL_SWITCH_S)
    listener = _bind(config)
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    log.info("Listening on %s; /health turns 200 when the model is loaded", url)
    if config.api_key:
        log.info("Requests need an API key")

    signals = asyncio.Semaphore(0)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.release)
    settings: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
    settings["timeout_graceful_shutdown"] = _FLUSH_TIMEOUT_S
    settings["http"] = functools.partial(WatchedConnection, period_s=config.connection_timeout)
    settings["proxy_headers"] = False  # or X-Forwarded-For would let any local caller pose as another tenant
    server = _Server(uvicorn.Config(create_app(engine, config, host), **settings))
    serving = asyncio.create_task(server.serve([listener]))
    try:
        signalled, started = asyncio.create_task(signals.acquire()), asyncio.create_task(engine.start())
        with importing():
            await asyncio.wait([signalled, started], return_when=asyncio.FIRST_COMPLETED)
        if not started.cancel():
            started.result()
            close_hub_session()
            log.info("Serving %s at %s/v1", config.served_model_name or engine.session.config.model, url)
            failed = asyncio.wrap_future(engine.session.ended)
            either: list[asyncio.Future[Any]] = [signalled, failed]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not failed.done():
                engine.session.stop_admitting()
                log.info("Draining for up to %g s; signal again to stop at once", config.drain_timeout)
                endings = [asyncio.create_task(engine.drain()), asyncio.create_task(signals.acquire())]
                await asyncio.wait(endings, timeout=config.drain_timeout, return_when=asyncio.FIRST_COMPLETED)
            if engine.session.state == "failed":
                raise await failed
    finally:
        await engine.close()
        server.should_exit = True
        await serving


def _bind(config: ServerConfig) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            config.host or None, config.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0  # the resolver's numbers are negative
        reason = os.strerror(number) if number > 0 else error
        raise StartupError(
            f"Cannot listen on {config.host} port {config.port}: {reason}. Choose another --port or --host."
        ) from None
    # asyncio turns off Nagle's algorithm, which would hold back tokens, only where the protocol is named.
    return _Listener(family, kind, protocol, listener.detach())
