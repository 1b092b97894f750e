"""The registry of LoRA adapters: load, unload and look up by name."""

import reprlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from engine_wire.errors import InvalidRequestError, StartupError, UnknownModelError
from engine_wire.model.lora import AdapterRef
from engine_wire.model.spec import ModelSpec
from engine_wire.model.tensor_files import TensorFileError
from engine_wire.options.config import EngineConfig

from .store import AdapterStore

_MAX_NAME_CHARS = 256
_OFF = "LoRA adapters are off. They take the option --enable-lora."


@dataclass(frozen=True)
class Adapter:
    path: str
    created: int
    ref: AdapterRef


class _Module(msgspec.Struct):
    name: str
    path: str


def named_paths(config: EngineConfig) -> dict[str, str]:
    """Parse --lora-modules, and validate the LoRA options that need no file."""
    if config.lora_modules and not config.enable_lora:
        raise StartupError("--lora-modules needs --enable-lora.")
    if config.enable_lora and config.num_cpu_loras < config.max_loras:
        raise StartupError(f"--max-cpu-loras {config.max_cpu_loras} must be at least --max-loras, {config.max_loras}.")
    paths: dict[str, str] = {}
    for text in config.lora_modules or ():
        try:
            is_json = text.lstrip().startswith("{")
            module = msgspec.json.decode(text, type=_Module) if is_json else _Module(*text.split("=", 1))
        except (TypeError, msgspec.DecodeError):
            form = 'NAME=PATH or {"name": NAME, "path": PATH}'
            raise StartupError(f"--lora-modules has {reprlib.repr(text)}, and takes {form}.") from None
        if module.name in paths:
            raise StartupError(f"--lora-modules has two adapters named {module.name!r}.")
        paths[module.name] = module.path
    return paths


class Adapters:
    """Thread-safe."""

    def __init__(self, config: EngineConfig) -> None:
        self.by_name: dict[str, Adapter] = {}  # replaced, never changed, so that readers need no lock
        self._config = config
        self._store = AdapterStore(config.num_cpu_loras) if config.enable_lora else None
        self._lock = threading.Lock()

    @property
    def fd(self) -> int:
        return self._store.fd if self._store else -1

    def load(self, name: str, path: str, spec: ModelSpec, *, replace: bool = False) -> None:
        """Validate and store an adapter. Running requests keep theirs if it is replaced or unloaded."""
        from .peft_folder import open_adapter  # it imports NumPy, which would delay every start

        if self._store is None:
            raise InvalidRequestError(_OFF)
        if not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME_CHARS and name.isprintable()):
            raise InvalidRequestError(
                f"An adapter's name takes 1 to {_MAX_NAME_CHARS} printable characters.", "lora_name"
            )
        self._check_free(name, replace)
        try:
            with open_adapter(path, spec, self._config.max_lora_rank) as source:
                ref = self._store.add(source.index, source.num_bytes, source.contents())
        except (ValueError, OverflowError, OSError, TensorFileError) as error:
            problem = f"Cannot load the adapter {name!r} from {path[:1000]!r}: {str(error).rstrip('.')}."
            raise InvalidRequestError(problem, "lora_path") from None
        with self._lock:
            self._check_free(name, replace)
            self.by_name = self.by_name | {name: Adapter(path, int(time.time()), ref)}

    def unload(self, name: str) -> None:
        with self._lock:
            self._find(name, "lora_name")
            self.by_name = {each: adapter for each, adapter in self.by_name.items() if each != name}

    def use(self, name: str) -> AdapterRef:
        ref = self._find(name, "adapter").ref
        assert self._store is not None
        self._store.use(ref.offset)
        return ref

    def describe(self) -> list[dict[str, object]]:
        store = self._store
        return [
            {"name": name, "path": adapter.path, "cached": bool(store and store.is_cached(adapter.ref.offset))}
            for name, adapter in self.by_name.items()
        ]

    def sweep(self, defer: Callable[[Callable[[], None]], None]) -> None:
        if self._store:
            self._store.sweep(defer)

    def close(self) -> None:
        if self._store:
            self._store.clear()

    def _find(self, name: str, field: str) -> Adapter:
        if adapter := self.by_name.get(name):
            return adapter
        known = f"Loaded: {reprlib.repr(list(self.by_name))}." if self._store else _OFF
        raise UnknownModelError(f"There is no adapter {reprlib.repr(name)}. {known}", field)

    def _check_free(self, name: str, replace: bool) -> None:
        if name in self.by_name and not replace:
            raise InvalidRequestError(f"An adapter named {name!r} is loaded already.", "lora_name")
