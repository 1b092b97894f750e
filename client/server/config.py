"""The HTTP server's options."""

import re
import urllib.parse
from typing import Annotated, Literal

from msgspec import Meta, Struct

from engine_wire.errors import StartupError
from engine_wire.options.config import EngineConfig
from engine_wire.options.fields import about

from .api_keys import API_KEY_VARIABLE, VLLM_KEY_VARIABLE

_HOST = re.compile(r"([\w*.-]+|\[[0-9a-f:.]+\])(:\d+)?", re.ASCII | re.IGNORECASE)


class ServerConfig(Struct, frozen=True, kw_only=True):
    host: Annotated[str, about("Address to listen on. Nothing else is reachable from another host.")] = "127.0.0.1"
    port: Annotated[Annotated[int, Meta(ge=0, le=65_535)], about("Port to listen on; 0 takes a free one.")] = 8000
    served_model_name: Annotated[
        tuple[str, ...] | None,
        about(
            "The model's names in the API, by default --model. A request may use any, and responses carry the first."
        ),
    ] = None
    api_key: Annotated[
        tuple[str, ...] | None,
        about(
            "Require one of these keys on every route but the probes, metrics and version. Each key is a tenant. "
            f"By default ${API_KEY_VARIABLE}, or else ${VLLM_KEY_VARIABLE}."
        ),
    ] = None
    allowed_origins: Annotated[
        tuple[str, ...] | None,
        about("Serve web pages from these origins, with CORS, or `*` for all. Pages of other sites get a 403."),
    ] = None
    allowed_hosts: Annotated[
        tuple[str, ...] | None,
        about(
            "Serve these names in the Host header, besides localhost and the server's address; `*` is a wildcard. "
            "Unset, other names get a 403 on loopback without a key, and are served otherwise."
        ),
    ] = None
    ssl_certfile: Annotated[
        str | None, about("Serve HTTPS with this PEM file: the certificate, then any intermediate ones.")
    ] = None
    ssl_keyfile: Annotated[str | None, about("The certificate's unencrypted key, unless --ssl-certfile holds it.")] = (
        None
    )
    ssl_ciphers: Annotated[str | None, about("The cipher suites of TLS 1.2, in OpenSSL's notation.")] = None
    root_path: Annotated[
        str | None, about("A prefix such as /llm, as behind a proxy. Every route answers with it and without it.")
    ] = None
    allow_runtime_lora_updating: Annotated[
        bool, about("Let callers load and unload adapters, from any folder or Hub id that the server can read.")
    ] = False
    api_server_count: Annotated[
        Annotated[int, Meta(ge=1, le=64)], about("HTTP processes. One streams a few thousand tokens a second.", "-asc")
    ] = 1
    scheduling_policy: Annotated[
        Literal["fcfs", "priority"],
        about("With `priority`, a request's `priority` counts. With `fcfs` it does not, and callers get fair shares."),
    ] = "fcfs"
    max_buffered_mib: Annotated[
        Annotated[int, Meta(ge=32, le=2**20)],
        about("MiB that each HTTP process may hold in request bodies, images and unread responses."),
    ] = 512
    connection_timeout: Annotated[
        Annotated[float, Meta(ge=0.1, le=86_400)],
        about("Close a connection that for this many seconds sends no request, or reads nothing of a waiting answer."),
    ] = 30.0
    drain_timeout: Annotated[
        Annotated[float, Meta(ge=0, le=86_400)],
        about("Seconds that requests get to finish after SIGTERM or Ctrl-C.", "--shutdown-timeout"),
    ] = 10.0
    otlp_traces_endpoint: Annotated[
        str | None, about("Export an OpenTelemetry span for each request to the OTLP collector at this URL.")
    ] = None

    def model_names(self, engine: EngineConfig) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, self.served_model_name or ()))) or (engine.model,)

    @property
    def path_prefix(self) -> str:
        """--root-path as request paths have it: decoded, and with no doubled or trailing slash."""
        return "".join(f"/{part}" for part in urllib.parse.unquote(self.root_path or "").split("/") if part)

    def __post_init__(self) -> None:
        if self.ssl_keyfile is not None and self.ssl_certfile is None:
            raise StartupError("--ssl-keyfile needs --ssl-certfile. Without it the server would not use TLS.")
        if self.ssl_ciphers and self.ssl_certfile is None:
            raise StartupError("--ssl-ciphers needs --ssl-certfile. Without it the server would not use TLS.")
        if re.search(r"://|[?#]", self.root_path or ""):
            raise StartupError(f"Invalid --root-path: {self.root_path!r} is not a path. Give one such as /llm.")
        for host in self.allowed_hosts or ():
            if not _HOST.fullmatch(host):
                raise StartupError(
                    f"Invalid --allowed-hosts: {host!r} is not a host. Give names or addresses without a scheme, "
                    "such as llm.example.com *.example.com 10.0.0.5 [fd00::5]."
                )
