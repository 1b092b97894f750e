"""Prompt types: text, token ids, chats, and prompts with images."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine_wire.errors import InvalidRequestError

from .chat import Chat, Conversation
from .images.sources import Source
from .images.tilers import Picture

Prompt = str | Sequence[int]
PromptWithImages = Mapping[str, Any]  # as in vLLM: prompt or prompt_token_ids, and multi_modal_data
Prompts = Prompt | PromptWithImages | Sequence[Prompt | PromptWithImages]


@dataclass(frozen=True)
class MultimodalPrompt:
    prompt: Prompt | Chat
    sources: Sequence[Source] = ()  # images not loaded yet
    pictures: Sequence[Picture] = ()

    @property
    def field(self) -> str:
        return "messages" if isinstance(self.prompt, Chat) else "prompt"


Input = Prompt | Chat | MultimodalPrompt


def as_prompts(prompts: Any) -> list[Input]:
    """Accept one prompt, as text or token ids, or several."""
    is_one = isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable)
    items: list[Any] = [prompts] if is_one else list(prompts)
    return [items] if not is_one and items and not isinstance(items[0], Iterable) else items


# The rest is for the Python API, where an image may be a file path.


def as_inputs(prompts: Prompts) -> list[Input]:
    return list(map(_with_images, as_prompts(prompts)))


def as_chats(messages: Conversation | Sequence[Conversation], **options: Any) -> list[Input]:
    """Accept one conversation or several."""
    given: Any = messages
    is_batch = isinstance(given, list | tuple) and given and isinstance(given[0], list | tuple)
    return [_chat(each, options) for each in (given if is_batch else [given])]


def as_prompt_or_chat(prompt: Prompt | PromptWithImages | Conversation, **options: Any) -> Input:
    given: Any = prompt
    is_chat = options or (isinstance(given, list | tuple) and given and isinstance(given[0], Mapping))
    return _chat(given, options) if is_chat else _with_images(given)


def _chat(messages: Conversation, options: dict[str, Any]) -> Chat:
    return Chat(messages, **options, may_name_files=True)


def _with_images(given: Any) -> Input:
    if not isinstance(given, Mapping):
        return given  # type: ignore[no-any-return]
    rest = dict(given)
    data = rest.pop("multi_modal_data", None) or {}
    if list(rest) not in (["prompt"], ["prompt_token_ids"]) or not isinstance(data, Mapping) or set(data) - {"image"}:
        raise InvalidRequestError(
            "A prompt must be text, a list of token ids, or a dict of prompt (or prompt_token_ids) and "
            f'multi_modal_data, which is {{"image": …}}. It is {reprlib.repr(given)}.',
            "prompt",
        )
    images = data.get("image")
    listed = images if isinstance(images, list | tuple) else [] if images is None else [images]
    sources = [Source(image, f"multi_modal_data.image[{index}]", True) for index, image in enumerate(listed)]
    [prompt] = rest.values()
    return MultimodalPrompt(prompt, sources)
