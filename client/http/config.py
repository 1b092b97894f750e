"""The server's own options, beside those of the engine."""

from typing import Annotated

from msgspec import Meta, Struct

from engine_wire.fields import about


class ServerConfig(Struct, frozen=True, kw_only=True):
    host: Annotated[str, about("Address to listen on. Nothing else is reachable from another host.")] = "127.0.0.1"
    port: Annotated[Annotated[int, Meta(ge=0, le=65_535)], about("Port to listen on; 0 takes a free one.")] = 8000
    served_model_name: Annotated[str | None, about("The model's name in the API. By default --model.")] = None
    api_key: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        about("Require this bearer token on every route but the probes and metrics."),
    ] = None
    allowed_origins: Annotated[
        tuple[str, ...] | None,
        about("Turn on CORS for pages from this origin, or `*` for all. Repeat it, or give a JSON list."),
    ] = None
    allow_runtime_lora_updating: Annotated[
        bool, about("Let callers load and unload adapters, from any folder or Hub id that the server can read.")
    ] = False
    connection_timeout: Annotated[
        Annotated[float, Meta(ge=0.1, le=86_400)],
        about("Close a connection that for this many seconds sends no request, or reads nothing of a waiting answer."),
    ] = 30.0
    drain_timeout: Annotated[
        Annotated[float, Meta(ge=0, le=86_400)], about("Seconds that requests get to finish after SIGTERM or Ctrl-C.")
    ] = 10.0
