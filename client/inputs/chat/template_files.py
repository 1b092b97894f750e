"""Loads chat templates from outside the tokenizer: --chat-template, and a processor's file."""

import os
from pathlib import Path

from engine_wire.errors import StartupError

from ...models.files import ModelFiles


def read_template(option: str | None) -> str | None:
    """Read --chat-template: a file name, or the template itself."""
    if option is None:
        return None
    if "{" in option and not os.path.exists(option):
        return option.removeprefix("\ufeff")  # as "$(cat FILE)" leaves it
    if not option.strip():
        raise StartupError("--chat-template is empty. Give a template or its file, or leave the option out.")
    try:
        template = Path(os.path.expanduser(option)).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"--chat-template is no template, and cannot be read as a file: {error}") from None
    if not template.strip():
        raise StartupError(f"--chat-template names {option}, which is empty. Fill it, or leave the option out.")
    return template


def processors_template(files: ModelFiles) -> str | None:
    """Read chat_template.json, where transformers 4 saved a vision model's."""
    if (files.folder / "chat_template.jinja").exists():
        return None
    template = files.read_settings("chat_template.json").get("chat_template")
    return template if isinstance(template, str) else None
