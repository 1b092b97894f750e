"""Checks the server's options against the engine's and against this host, before anything starts.

`read_pem` checks those of TLS.
"""

from engine_wire.errors import StartupError
from engine_wire.options.config import EngineConfig

from ..lora.registry import named_paths
from .config import ServerConfig
from .span_link import check_tracing


def check_options(config: ServerConfig, engine: EngineConfig) -> None:
    if config.allow_runtime_lora_updating and not engine.enable_lora:
        raise StartupError("--allow-runtime-lora-updating needs --enable-lora.")
    for name in named_paths(engine):
        if name in config.model_names(engine):
            raise StartupError(f"--lora-modules names an adapter {name!r}, which is the model's own name.")
    if config.otlp_traces_endpoint is not None:
        check_tracing(config.otlp_traces_endpoint)
