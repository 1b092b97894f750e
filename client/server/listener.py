"""Binds the listening socket. The supervisor holds it, so connections wait in its backlog while no process accepts."""

import os
import resource
import socket

from engine_wire.errors import StartupError

from .config import ServerConfig

_BACKLOG = 4096
_MIN_DESCRIPTORS = 128
_DESCRIPTORS_PER_CHILD = 8


def raise_descriptor_limit(num_children: int) -> None:
    """Take all that the hard limit allows, since each connection needs one. Raise if that is too few to serve."""
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit < (needed := _MIN_DESCRIPTORS + _DESCRIPTORS_PER_CHILD * num_children):
        raise StartupError(
            f"Too few file descriptors: the hard limit is {limit}, and this server needs at least {needed}, and one "
            "more for each connection. Raise it with `ulimit -n`, LimitNOFILE in systemd, or --ulimit nofile in Docker."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))


def bind(config: ServerConfig) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(
            config.host or None, config.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0  # the resolver's numbers are negative
        reason = os.strerror(number) if number > 0 else error
        raise StartupError(
            f"Cannot listen on {config.host} port {config.port}: {reason}. Choose another --port or --host."
        ) from None


def url_of(listener: socket.socket, config: ServerConfig) -> str:
    scheme = "https" if config.ssl_certfile else "http"
    host, port = listener.getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
