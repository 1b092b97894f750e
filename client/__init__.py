"""The client process: the Python API, and the HTTP server on top of it. Start reading at session.py.

Imports within this package must be relative, because `lockstep` may load it under another name.
"""

from engine_wire.errors import (
    ContextLengthError,
    EngineFailedError,
    InvalidRequestError,
    LockstepError,
    QueueFullError,
    RequestFailedError,
    StartupError,
    UnavailableError,
    UnknownModelError,
)
from engine_wire.faults.incidents import Incident
from engine_wire.options.sampling_params import SamplingParams

from .async_engine import AsyncEngine
from .engine import Engine
from .outputs.results import CompletionOutput, Delta, RequestOutput, TokenLogprob

__all__ = [
    "AsyncEngine",
    "CompletionOutput",
    "ContextLengthError",
    "Delta",
    "Engine",
    "EngineFailedError",
    "Incident",
    "InvalidRequestError",
    "LockstepError",
    "QueueFullError",
    "RequestFailedError",
    "RequestOutput",
    "SamplingParams",
    "StartupError",
    "TokenLogprob",
    "UnavailableError",
    "UnknownModelError",
]
