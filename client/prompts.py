"""From what a caller gives to a request that is safe for the engine and the ranks."""

import hashlib
import operator
import reprlib
import secrets
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from client.capacity import Capacity
from client.tokenizer import Tokenizer
from engine_wire.client_messages import Request
from engine_wire.errors import InvalidRequestError
from engine_wire.sampling_params import SamplingParams

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]

MAX_CHAT_PARTS = 8192  # a template renders in Python, before the length in tokens is known


@dataclass(frozen=True)
class Chat:
    messages: Conversation


def as_prompts(prompts: Prompt | Sequence[Prompt]) -> list[Prompt | Chat]:
    """One prompt, as text or token ids, or several."""
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
        return [prompts]
    items: list[Any] = list(prompts)
    return [items] if items and not isinstance(items[0], Iterable) else items


def as_chats(messages: Conversation | Sequence[Conversation]) -> list[Prompt | Chat]:
    """One conversation, or several."""
    given: Any = messages
    is_batch = isinstance(given, list | tuple) and given and isinstance(given[0], list | tuple)
    return [Chat(each) for each in given] if is_batch else [Chat(given)]


def as_prompt_or_chat(prompt: Prompt | Conversation) -> Prompt | Chat:
    given: Any = prompt
    is_chat = isinstance(given, list | tuple) and given and isinstance(given[0], Mapping)
    return Chat(given) if is_chat else given


class RequestBuilder:
    def __init__(self, tokenizer: Tokenizer, capacity: Capacity) -> None:
        self.tokenizer = tokenizer
        self.max_model_len = capacity.max_model_len
        self._capacity = capacity

    def build(self, prompt: Prompt | Chat, params: SamplingParams) -> Request:
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError(f"params must be a SamplingParams, not {reprlib.repr(params)}", "params")
        params = params.checked()
        field = "messages" if isinstance(prompt, Chat) else "prompt"
        token_ids = self._tokenize(prompt, field)
        if not token_ids:
            raise InvalidRequestError(f"{field} is empty: it must have at least one token", field)
        vocab_size = len(self.tokenizer.token_bytes)
        if (stray := next((each for each in token_ids if not 0 <= each < vocab_size), None)) is not None:
            raise InvalidRequestError(
                f"{field} holds the token id {reprlib.repr(stray)}, outside 0 to {vocab_size - 1}", field
            )

        max_tokens = self._capacity.grant(len(token_ids), params, field)
        computed = msgspec.structs.replace(params, priority=0, deadline_s=None, cache_salt=None)
        digest = hashlib.blake2b(msgspec.msgpack.encode((token_ids, computed)), digest_size=16).digest()
        seed = secrets.randbits(63) if params.seed in (None, -1) else params.seed
        params = msgspec.structs.replace(params, seed=seed, max_tokens=max_tokens)
        return Request(uuid.uuid4().hex, tuple(token_ids), params, digest)

    def _tokenize(self, prompt: Prompt | Chat, field: str) -> list[int]:
        if isinstance(prompt, Chat):
            # The template writes any special tokens itself.
            return self._encode(self.tokenizer.render_chat(_plain_messages(prompt.messages)), field, special=False)
        if isinstance(prompt, str):
            return self._encode(prompt, field, special=True)
        try:
            if not isinstance(prompt, bytes):
                return list(map(operator.index, prompt))
        except TypeError:
            pass
        raise InvalidRequestError(f"prompt must be text or a list of token ids, not {reprlib.repr(prompt)}", field)

    def _encode(self, text: str, field: str, *, special: bool) -> list[int]:
        if len(text) > self.max_model_len * self.tokenizer.max_token_bytes:
            message = f"The prompt has {len(text)} characters, too many for a context of {self.max_model_len} tokens."
            raise InvalidRequestError(message, field)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"{field} is not valid Unicode at character {error.start}", field) from None
        return self.tokenizer.encode(text, add_special_tokens=special)


def _plain_messages(messages: Conversation) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequestError(
            f"messages must be a list of at least one message, not {reprlib.repr(messages)}", "messages"
        )
    if len(messages) > MAX_CHAT_PARTS:
        raise InvalidRequestError(f"messages has {len(messages)} entries; the limit is {MAX_CHAT_PARTS}", "messages")
    plain, num_parts = [], 0
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InvalidRequestError(f"messages[{index}] must be an object with a role and content", "messages")
        content = message.get("content")
        num_parts += len(content) if isinstance(content, list | tuple) else 1
        if num_parts > MAX_CHAT_PARTS:
            raise InvalidRequestError(f"messages has over {MAX_CHAT_PARTS} parts of content, the limit", "messages")
        plain.append({**message, "content": _text_of(content, f"messages[{index}].content")})
    return plain


def _text_of(content: Any, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content if isinstance(content, list | tuple) else [content]:
        match part:
            case {"type": "text", "text": str(text)} | str(text):
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                raise InvalidRequestError(
                    f"{where} has a part of type {kind[:40]!r}; this model reads only text", "messages"
                )
            case _:
                raise InvalidRequestError(
                    f"{where} must be text or a list of text parts, not {reprlib.repr(part)}", "messages"
                )
    return "\n".join(texts)
