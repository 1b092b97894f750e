"""Validates and tokenizes prompts into engine requests. Nothing unvalidated gets past this module."""

import contextlib
import functools
import hashlib
import operator
import reprlib
import secrets
import uuid
from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from engine_wire.errors import ContextLengthError, InvalidRequestError
from engine_wire.messages.client_messages import Request
from engine_wire.model.images import Image
from engine_wire.model.spec import ModelSpec
from engine_wire.options.config import EngineConfig
from engine_wire.options.sampling_params import SamplingParams

from .capacity import Capacity
from .chat import Chat, ChatTemplate
from .images import ImageReader
from .prompt_types import Input, MultimodalPrompt
from .settings import InputSettings
from .thought_rules import ThoughtRulesBuilder
from .token_rules import Grammars, TokenRulesBuilder, check_token_ids
from .tokenizer import Tokenizer

MAX_TOKENIZE_CHARS = 2**22  # for a text that may exceed the context, because it is truncated or only counted


class RequestBuilder:
    """Its `capacity` must be set before it builds or tokenizes anything."""

    capacity: Capacity

    def __init__(
        self, settings: InputSettings, config: EngineConfig, spec: ModelSpec, tokenizer: Tokenizer, grammars: Grammars
    ) -> None:
        self.tokenizer = tokenizer
        self.defaults = settings.defaults
        self.rules = TokenRulesBuilder(tokenizer, grammars)
        self.images = ImageReader(settings.images, config, spec, tokenizer) if settings.images else None
        placeholder = self.images.placeholder if self.images else ""
        self.template = ChatTemplate(
            tokenizer.wrapper,
            settings.template,
            config.tool_call_parser,
            placeholder,
            reasoning_parser=config.reasoning_parser,
            defaults=config.default_chat_template_kwargs,
        )
        form = self.template.reasoning_format
        self.thoughts = ThoughtRulesBuilder(form, tokenizer) if form else None

    @property
    def max_model_len(self) -> int:
        return self.capacity.max_model_len

    def build(
        self, prompts: Sequence[Input], params: SamplingParams, *, lowers_max_tokens: bool = False
    ) -> list[Request]:
        """Return one request for each prompt, or raise InvalidRequestError.

        With `lowers_max_tokens`, a limit that does not fit is lowered, for clients that ask for a fixed, large one.
        """
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError(f"params must be a SamplingParams, not {reprlib.repr(params)}", "params")
        params = self.defaults.fill(params.checked())
        rules = self.rules.rules_for(params)
        digest_params = replace(params, priority=0, deadline_s=None, cache_salt=None, adapter=None)
        key = hashlib.blake2b(msgspec.msgpack.encode((digest_params, rules))).digest()
        requests = []
        for prompt in prompts:
            given = self.load_images(prompt)
            text, whole = self._encode(given, params.add_special_tokens, must_fit=params.truncate_prompt_tokens is None)
            self._check_tokens(whole, given.field)
            token_ids, images = self._truncate(whole, given, params)
            # KV slots before position 0, which cross-attention images take.
            slots = sum(each.num_slots for each in images) if self.images and self.images.has_cross_attention else 0
            max_tokens = self._max_tokens(len(token_ids), params, given.field, slots, may_lower=lowers_max_tokens)

            contents = msgspec.msgpack.encode((token_ids, [image.digest for image in images]))
            digest = hashlib.blake2b(contents, digest_size=16, key=key).digest()
            has_own_seed = params.seed not in (None, -1)
            seed = params.seed if has_own_seed else secrets.randbits(63)
            own_params = replace(params, seed=seed, max_tokens=max_tokens)
            request = Request(uuid.uuid4().hex, tuple(token_ids), own_params, digest, has_own_seed=has_own_seed)
            request = replace(request, rules=rules, images=images, num_image_slots=slots)
            if self.thoughts:
                has_ending = len(token_ids) == len(whole) or params.truncation_side == "left"
                chat = given.prompt if isinstance(given.prompt, Chat) and has_ending else None
                request = self.thoughts.apply(request, self.template.plan_reasoning(chat, text) if chat else None)
            requests.append(request)
        return requests

    def load_images(self, prompt: Input) -> MultimodalPrompt:
        """Fetch and decode the images, which may block. A loaded prompt is returned as is."""
        if not isinstance(given := prompt, MultimodalPrompt):
            given = MultimodalPrompt(given, self.template.images_in(given) if isinstance(given, Chat) else ())
        if not given.sources:
            return given
        if self.images is None:
            raise InvalidRequestError(f"{given.field} has an image; this model reads only text", given.field)
        return MultimodalPrompt(given.prompt, pictures=self.images.load(given.sources, given.field))

    def tokenize(self, given: MultimodalPrompt, add_special_tokens: bool | None, *, must_fit: bool) -> list[int]:
        """Tokenize a result of `load_images`. With `must_fit`, reject an overlong text before tokenizing."""
        return self._encode(given, add_special_tokens, must_fit=must_fit)[1]

    def _encode(
        self, given: MultimodalPrompt, add_special_tokens: bool | None, *, must_fit: bool
    ) -> tuple[str, list[int]]:
        """Return the rendered text, if it is a chat, and the tokens."""
        prompt, field, text = given.prompt, given.field, ""
        check_length = functools.partial(self._check_length, field=field, must_fit=must_fit)
        if isinstance(prompt, Chat):  # the template writes any special tokens itself
            text = self.template.render(prompt, check_length)
            _check_unicode(text, field)
            token_ids = self.template.encoder.encode(text, add_special_tokens=bool(add_special_tokens))
        elif isinstance(prompt, str):
            check_length(len(prompt))
            _check_unicode(prompt, field)
            token_ids = self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens is not False)
        else:
            token_ids = _as_token_ids(prompt)
        return text, self.images.expand(token_ids, given.pictures, field) if self.images else token_ids

    def _check_length(self, num_chars: int, *, field: str, must_fit: bool) -> None:
        max_token_bytes = self.tokenizer.max_token_bytes
        limit = max(self.max_model_len * max_token_bytes, 0 if must_fit else MAX_TOKENIZE_CHARS)
        if num_chars > limit:
            details = (
                f"That count is a lower bound: the prompt has at least {num_chars} characters, and one of over {limit} "
                "is not tokenized."
            )
            raise ContextLengthError.of(-(-num_chars // max_token_bytes), self.max_model_len, details, field)

    def _check_tokens(self, token_ids: list[int], field: str) -> None:
        if not token_ids:
            raise InvalidRequestError(f"{field} is empty: it must have at least one token", field)
        text_ids = set(token_ids) - {self.images.token_id} if self.images else token_ids
        check_token_ids(text_ids, len(self.tokenizer.token_bytes), field)

    def _truncate(
        self, token_ids: list[int], given: MultimodalPrompt, params: SamplingParams
    ) -> tuple[list[int], tuple[Image, ...]]:
        """Return the tokens that are kept, and the images with their positions."""
        kept, num_kept = token_ids, params.truncate_prompt_tokens
        num_wanted = 1 if params.max_tokens is None else params.max_tokens
        if num_kept == -1:
            num_kept = max(1, self.max_model_len - num_wanted)
        if num_kept:
            kept = token_ids[:num_kept] if params.truncation_side == "right" else token_ids[-num_kept:]
        if (images := self.images.place(kept, given.pictures) if self.images else ()) is None:
            message = f"truncate_prompt_tokens would keep {num_kept} tokens, and cut off an image or part of one."
            if (num_tokens := len(token_ids) + num_wanted) > self.max_model_len:
                raise ContextLengthError.of(num_tokens, self.max_model_len, message, "truncate_prompt_tokens")
            raise InvalidRequestError(message, "truncate_prompt_tokens")
        return kept, images

    def _max_tokens(
        self, prompt_len: int, params: SamplingParams, field: str, image_slots: int, *, may_lower: bool
    ) -> int:
        if may_lower and params.max_tokens:
            fitting = self.capacity.resolve_max_tokens(prompt_len, replace(params, max_tokens=None), field, image_slots)
            return min(params.max_tokens, fitting)
        granted = self.capacity.resolve_max_tokens(prompt_len, params, field, image_slots)
        if params.max_tokens is None and self.defaults.max_tokens:
            return min(granted, max(self.defaults.max_tokens, params.min_tokens or 0))
        return granted


def _as_token_ids(prompt: Sequence[int]) -> list[int]:
    with contextlib.suppress(TypeError):
        if not isinstance(prompt, bytes | Mapping) and bool not in map(type, items := list(prompt)):
            return list(map(operator.index, items))
    raise InvalidRequestError(f"prompt must be text or a list of token ids, not {reprlib.repr(prompt)}", "prompt")


def _check_unicode(text: str, field: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"{field} is not valid Unicode at character {error.start}", field) from None
