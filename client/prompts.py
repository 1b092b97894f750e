"""From what a caller gives to a request that is safe for the engine and the ranks."""

import hashlib
import operator
import reprlib
import secrets
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from client.adapters import Adapters
from client.capacity import Capacity
from client.chat import Chat, ChatTemplate, Conversation
from client.defaults import Defaults
from client.token_rules import RuleMaker, check_token_ids
from client.tokenizer import Tokenizer
from engine_wire.client_messages import Request
from engine_wire.errors import InvalidRequestError
from engine_wire.sampling_params import SamplingParams

Prompt = str | Sequence[int]

MAX_UNFITTED_CHARS = 2**22  # of a text that need not fit the context: one that is truncated, or only counted


def as_prompts(prompts: Prompt | Sequence[Prompt]) -> list[Prompt | Chat]:
    """One prompt, as text or token ids, or several."""
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
        return [prompts]
    items: list[Any] = list(prompts)
    return [items] if items and not isinstance(items[0], Iterable) else items


def as_chats(messages: Conversation | Sequence[Conversation], **options: Any) -> list[Prompt | Chat]:
    """One conversation, or several."""
    given: Any = messages
    is_batch = isinstance(given, list | tuple) and given and isinstance(given[0], list | tuple)
    return [Chat(each, **options) for each in (given if is_batch else [given])]


def as_prompt_or_chat(prompt: Prompt | Conversation, **options: Any) -> Prompt | Chat:
    given: Any = prompt
    is_chat = options or (isinstance(given, list | tuple) and given and isinstance(given[0], Mapping))
    return Chat(given, **options) if is_chat else given


class RequestBuilder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        rules: RuleMaker,
        defaults: Defaults,
        capacity: Capacity,
        adapters: Adapters,
    ) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self.max_model_len = capacity.max_model_len
        self.rules = rules
        self._defaults = defaults
        self._capacity = capacity
        self._adapters = adapters

    def build(self, prompts: Sequence[Prompt | Chat], params: SamplingParams) -> list[Request]:
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError(f"params must be a SamplingParams, not {reprlib.repr(params)}", "params")
        params = self._defaults.fill(params.checked())
        rules = self.rules.rules_for(params)
        adapter = None if params.adapter is None else self._adapters.use(params.adapter)
        essential = replace(params, priority=0, deadline_s=None, cache_salt=None, adapter=None)
        settings = msgspec.msgpack.encode((essential, rules, adapter and adapter.digest))
        settings_digest, requests = hashlib.blake2b(settings).digest(), []
        for prompt in prompts:
            token_ids = self._fitted(prompt, params)
            digest = hashlib.blake2b(msgspec.msgpack.encode(token_ids), digest_size=16, key=settings_digest).digest()
            seed = secrets.randbits(63) if params.seed in (None, -1) else params.seed
            own = replace(params, seed=seed, max_tokens=self._max_tokens(len(token_ids), params, _field_of(prompt)))
            requests.append(Request(uuid.uuid4().hex, tuple(token_ids), own, digest, rules=rules, adapter=adapter))
        return requests

    def tokenize(self, prompt: Prompt | Chat, add_special_tokens: bool | None, *, must_fit: bool) -> list[int]:
        """A text that `must_fit` is refused unread if it has too many characters for the context."""
        field = _field_of(prompt)
        if not isinstance(prompt, str | Chat):
            return self._checked_ids(prompt)
        text = prompt if isinstance(prompt, str) else self.template.render(prompt)
        limit = max(self.max_model_len * self.tokenizer.max_token_bytes, 0 if must_fit else MAX_UNFITTED_CHARS)
        if len(text) > limit:
            reason = (
                f"too many for a context of {self.max_model_len} tokens" if must_fit else f"over the limit of {limit}"
            )
            raise InvalidRequestError(f"The prompt has {len(text)} characters, {reason}.", field)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"{field} is not valid Unicode at character {error.start}", field) from None
        # A template writes any special tokens itself.
        special = isinstance(prompt, str) if add_special_tokens is None else add_special_tokens
        return self.tokenizer.encode(text, add_special_tokens=special)

    def _fitted(self, prompt: Prompt | Chat, params: SamplingParams) -> list[int]:
        field, num_kept = _field_of(prompt), params.truncate_prompt_tokens
        token_ids = self.tokenize(prompt, params.add_special_tokens, must_fit=num_kept is None)
        if not token_ids:
            raise InvalidRequestError(f"{field} is empty: it must have at least one token", field)
        check_token_ids(token_ids, len(self.tokenizer.token_bytes), field)
        if num_kept == -1:
            num_kept = max(1, self.max_model_len - (1 if params.max_tokens is None else params.max_tokens))
        return token_ids[-num_kept:] if num_kept else token_ids

    def _max_tokens(self, prompt_len: int, params: SamplingParams, field: str) -> int:
        granted = self._capacity.grant(prompt_len, params, field)
        if params.max_tokens is None and self._defaults.max_tokens:
            return min(granted, max(self._defaults.max_tokens, params.min_tokens or 0))
        return granted

    def _checked_ids(self, prompt: Sequence[int]) -> list[int]:
        try:
            if not isinstance(prompt, bytes | Mapping) and bool not in map(type, items := list(prompt)):
                return list(map(operator.index, items))
        except TypeError:
            pass
        raise InvalidRequestError(f"prompt must be text or a list of token ids, not {reprlib.repr(prompt)}", "prompt")


def _field_of(prompt: Prompt | Chat) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"
