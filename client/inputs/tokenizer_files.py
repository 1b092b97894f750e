"""Loads the transformers tokenizer from a model folder, tolerating byte-order marks."""

import codecs
import contextlib
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from engine_wire.errors import StartupError

# Any one will do. transformers converts the last two.
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "tekken.json")
SETTINGS_FILES = ("config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json")
_TEXT_FILES = (*SETTINGS_FILES, "tekken.json", "chat_template.jinja", "additional_chat_templates/*.jinja")


def load_pretrained(folder: Path) -> Any:
    """Load from a clean copy if a file has a byte-order mark, which transformers would read as text."""
    from transformers import PreTrainedTokenizerFast  # unlike AutoTokenizer, it does not import torch

    paths = [path for pattern in _TEXT_FILES for path in folder.glob(pattern)]
    try:
        with contextlib.ExitStack() as stack:
            source = folder
            if any(map(_has_bom, paths)):
                source = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                _copy_without_bom(folder, paths, source)
            return PreTrainedTokenizerFast.from_pretrained(source)
    except Exception as error:
        for path in paths:
            _check_readable(path)
        raise StartupError(f"Cannot load the tokenizer in {folder}: {type(error).__name__}: {error}") from None


def _has_bom(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8


def _copy_without_bom(folder: Path, paths: list[Path], target: Path) -> None:
    for path in paths:
        (copy := target / path.relative_to(folder)).parent.mkdir(exist_ok=True)
        copy.write_text(path.read_text("utf-8-sig"), "utf-8")
    for path in folder.glob("tokenizer.model*"):
        (target / path.name).symlink_to(path)


def _check_readable(path: Path) -> None:
    """Name the unreadable file, which transformers' errors do not."""
    try:
        text = path.read_text("utf-8-sig")
        if path.suffix == ".json":
            msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from None
