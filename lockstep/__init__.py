"""The Python API under a name that a user's own `client.py` cannot shadow. The code is in `client`."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING


def _import_client() -> ModuleType:
    """Import our `client` package. If the user has a module of that name, load ours as `lockstep._client`."""
    ours = Path(__file__).resolve().parents[1] / "client" / "__init__.py"
    try:
        found = importlib.util.find_spec("client")
    except ValueError:  # sys.modules holds one without a spec, such as a mock
        found = None
    if found and found.origin and Path(found.origin).resolve() == ours.resolve():
        return importlib.import_module("client")
    spec = importlib.util.spec_from_file_location(f"{__name__}._client", ours)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:  # by name, so that they are untyped rather than missing if a checker finds the user's client.py
    from client import AsyncEngine as AsyncEngine
    from client import CompletionOutput as CompletionOutput
    from client import ContextLengthError as ContextLengthError
    from client import Delta as Delta
    from client import Engine as Engine
    from client import EngineFailedError as EngineFailedError
    from client import Incident as Incident
    from client import InvalidRequestError as InvalidRequestError
    from client import LockstepError as LockstepError
    from client import QueueFullError as QueueFullError
    from client import RequestFailedError as RequestFailedError
    from client import RequestOutput as RequestOutput
    from client import SamplingParams as SamplingParams
    from client import StartupError as StartupError
    from client import TokenLogprob as TokenLogprob
    from client import UnavailableError as UnavailableError
    from client import UnknownModelError as UnknownModelError
else:
    _client = _import_client()
    __all__ = _client.__all__
    globals().update({name: getattr(_client, name) for name in __all__})
