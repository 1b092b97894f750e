"""Runs uvicorn on the supervisor's listening socket, until the supervisor says to exit."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator
from typing import Any

import uvicorn

from ..background import shorten_gil_turns
from ..server.heartbeat import HEARTBEAT_S
from ..server.messages import HttpLaunch
from ..server.tls import server_context
from .acceptor import Acceptor
from .app import create_app
from .budget import Budget
from .connections import Connections, WatchedConnection
from .handshakes import Handshakes
from .input_pool import InputPool
from .log_forwarding import forward_logs
from .selector import FairSelector
from .supervisor_link import SupervisorLink
from .tls_connection import TlsConnection

_FLUSH_TIMEOUT_S = 2  # for the last events to reach their readers


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the supervisor. uvicorn would stop accepting, and /health must respond during the drain."""
        yield


def serve(launch: HttpLaunch) -> None:
    asyncio.SelectorEventLoop(selector := FairSelector()).run_until_complete(_serve(launch, selector))


async def _serve(launch: HttpLaunch, selector: FairSelector) -> None:
    config = launch.server
    shorten_gil_turns()
    link = SupervisorLink(launch.supervisor_address)
    forward_logs(link)
    # asyncio turns off Nagle's algorithm, which would hold back tokens, only where the protocol is named.
    listener = socket.socket(proto=socket.IPPROTO_TCP, fileno=launch.listener_fd)
    budget, pool = Budget(config.max_buffered_mib * 2**20), InputPool(socket.socket(fileno=launch.input_server_fd))
    app = create_app(link, pool, budget, launch.engine, config, listener.getsockname()[0])
    settings: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
    settings["timeout_graceful_shutdown"] = _FLUSH_TIMEOUT_S
    settings["proxy_headers"] = False  # or X-Forwarded-For would let any local caller pose as another tenant
    server = _Server(uvicorn.Config(app, **settings))
    server.config.load()
    connections = Connections(budget, selector, config.connection_timeout)
    tls, handshakes = launch.tls_pem and server_context(launch.tls_pem, config.ssl_ciphers), Handshakes()

    def new_protocol(number: int) -> WatchedConnection:
        arguments: tuple[Any, ...] = (connections, server.config, server.server_state, {})
        return TlsConnection(tls, handshakes, number, *arguments) if tls else WatchedConnection(*arguments)

    await link.has_view.wait()
    serving = asyncio.create_task(server.serve(sockets=[]))
    # A process that was given up may be woken for its stack, and must take no connection to its death.
    may_accept, room, is_shared = launch.files.beat, connections.num_free_descriptors, config.api_server_count > 1
    acceptor = Acceptor(listener, new_protocol, may_accept, max_waiting=room, is_shared=is_shared)
    while not serving.done():
        launch.files.beat()
        link.tick(HEARTBEAT_S)
        if link.should_exit:
            acceptor.close()
            server.should_exit = True
        await asyncio.wait([serving], timeout=HEARTBEAT_S)
    await serving
