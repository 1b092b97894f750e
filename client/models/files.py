"""Locates the files of a model or an adapter, in a folder or on the Hugging Face Hub."""

import itertools
import os
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
import msgspec

from engine_wire.errors import StartupError

from ..inputs.tokenizer_files import SETTINGS_FILES, VOCABULARY_FILES
from .hub import cached_snapshot, fetch_file, fetch_files, first_line

Parsed = TypeVar("Parsed")

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_TEMPLATE_FILES = ("*.jinja", "chat_template.json")
_SMALL_FILES = (*SETTINGS_FILES, *_TEMPLATE_FILES, "generation_config.json", "*processor_config.json", _INDEX)


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class ModelFiles:
    """A model's files. The small ones come first, so that an unsupported model is rejected before weights download."""

    def __init__(self, model: str) -> None:
        self._model = model
        local = _folder_at(model)
        self._is_local = local is not None
        if local is None and _is_path(model):
            raise StartupError(
                f"--model {model!r} is not a folder. Give the folder that holds config.json, or a Hub id."
            )
        self.folder = local.resolve() if local else self._find_on_hub()
        for names in (("config.json",), VOCABULARY_FILES):
            if not any((self.folder / name).is_file() for name in names):
                raise StartupError(
                    f"{model} has no {' or '.join(names)}, which save_pretrained in transformers would write."
                )

    def read_json(self, name: str, kind: type[Parsed]) -> Parsed:
        try:
            return msgspec.json.decode((self.folder / name).read_text("utf-8-sig"), type=kind)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise StartupError(f"Cannot read {name} of {self._model}: {error}") from None

    def read_settings(self, name: str) -> dict[str, Any]:
        """Read a JSON object, or return {} if the file does not exist."""
        return self.read_json(name, dict[str, Any]) if (self.folder / name).exists() else {}

    def weight_files(self) -> tuple[str, ...]:
        if (self.folder / _WEIGHTS).exists() or not (self.folder / _INDEX).exists():
            return (str(self.folder / _WEIGHTS),)
        names = set(self.read_json(_INDEX, _Index).weight_map.values())
        return tuple(str(self.folder / name) for name in sorted(names))

    def fetch_weights(self) -> None:
        for path in itertools.filterfalse(os.path.exists, self.weight_files()):
            name = os.path.relpath(path, self.folder)
            if self._is_local:
                raise StartupError(f"{self._model} has no {name}. Lockstep reads weights only from safetensors files.")
            fetch_file(self._model, name, self.folder)

    def _find_on_hub(self) -> Path:
        """Complete the cached revision if it has weights, or else fetch the latest."""
        cached = cached_snapshot(self._model)
        has_weights = cached and any(cached.glob("*.safetensors"))
        folder = fetch_files(self._model, _SMALL_FILES, cached if has_weights else None)
        return folder if (folder / "tokenizer.json").exists() else fetch_files(self._model, VOCABULARY_FILES, folder)


def find_adapter(path: str, names: list[str]) -> Path:
    """Return a local folder, or download the files `names` of a Hub id. Raise ValueError if it is neither."""
    if local := _folder_at(path):
        return local
    if _is_path(path):
        raise ValueError("it is not a folder")
    try:
        return Path(huggingface_hub.snapshot_download(path, allow_patterns=names))
    except Exception as error:
        raise ValueError(f"it is not a folder, and cannot be fetched from the Hub ({first_line(error)})") from None


def _folder_at(name: str) -> Path | None:
    path = Path(os.path.expanduser(name))
    return path if name and path.is_dir() else None


def _is_path(name: str) -> bool:
    return Path(os.path.expanduser(name)).exists() or name.startswith(("/", ".", "~"))
