"""Normalizes request fields: other servers' aliases and loose types become our own names and types.

A known field is honoured or rejected, never ignored.
"""

import contextlib
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from msgspec import Struct

from engine_wire.errors import InvalidRequestError
from engine_wire.options.fields import convert
from engine_wire.options.sampler_settings import GUIDES

from ..json_bodies import parse_embedded

# Each field's accepted names. The first that is set wins.
_ALIASES = {
    "max_tokens": ("max_completion_tokens", "max_tokens", "max_new_tokens", "n_predict", "num_predict"),
    "min_tokens": ("min_tokens", "min_length"),
    "stop": ("stop", "stopping_strings"),
    "seed": ("seed", "sampler_seed"),
    "typical_p": ("typical_p", "typical"),
    "nsigma": ("nsigma", "top_n_sigma"),
    "mirostat_mode": ("mirostat_mode", "mirostat"),
    "repetition_penalty": ("repetition_penalty", "rep_pen", "repeat_penalty"),
    "repetition_penalty_range": ("repetition_penalty_range", "rep_pen_range", "repeat_last_n"),
    "dry_range": ("dry_range", "dry_penalty_last_n"),
    "sampler_priority": ("sampler_priority", "sampler_order"),
    "bad_words": ("bad_words", "banned_strings"),
    "add_special_tokens": ("add_special_tokens", "add_bos_token"),
}
# Aliases of constraints. Two that differ are an error, so none wins.
_GUIDE_NAMES = {"json_schema": "guided_json", "grammar": "guided_grammar", "grammar_string": "guided_grammar"}

# Unsupported fields that would change the output, each with its neutral values.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["suffix", "chat_template", "guided_whitespace_pattern", "structural_tag"], ("",)),
    **dict.fromkeys(["functions", "logits_processors", "prompt_embeds", "mm_processor_kwargs"], ([], {})),
    **dict.fromkeys(["audio", "web_search_options"], ()),
    **dict.fromkeys(["guidance_scale", "num_beams", "encoder_repetition_penalty"], (1,)),
    **dict.fromkeys(["penalty_alpha", "repetition_decay", "adaptive_target", "token_healing"], (0,)),
    **dict.fromkeys(["return_token_ids", "return_tokens_as_token_ids"], (False,)),
    "function_call": ("none", "auto"),
    "min_keep": (0, 1),
    "modalities": (["text"],),
}
_REPLACED_BY = {"functions": "tools", "function_call": "tools and tool_choice"}

# text-generation-webui's names for sampler stages, which SillyTavern sends. None marks one that we cannot reorder.
_WEBUI_STAGES = {
    **dict.fromkeys(["repetition_penalty", "presence_penalty", "frequency_penalty"], "penalties"),
    **dict.fromkeys(["mirostat", "adaptive_p", "encoder_repetition_penalty"], None),
    "dynamic_temperature": "temperature",
    "quadratic_sampling": "quadratic",
    "top_n_sigma": "top_nsigma",
}

_ID_LISTS = ("custom_token_bans", "allowed_token_ids", "stop_token_ids")
_COMMA_LISTS = (*_ID_LISTS, "sampler_priority", "dry_sequence_breakers")
_LISTS = (*_COMMA_LISTS, "stop", "bad_words", "guided_choice", "tools")


class _NamedSchema(Struct):
    schema: dict[str, Any]
    strict: bool | None = None


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    schema: dict[str, Any] | None = None  # where llama.cpp has it
    strict: bool | None = None


class _StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: Any = None
    regex: Any = None
    choice: Any = None
    grammar: Any = None
    json_object: bool | None = None
    disable_fallback: bool | None = None  # there is no fallback
    disable_any_whitespace: bool | None = None  # already the default


class _Guides(Struct):
    response_format: _ResponseFormat | None = None
    structured_outputs: _StructuredOutputs | None = None


class Fields:
    """A request's normalized `values`, and the names that the caller used for them."""

    def __init__(self, sent: dict[str, Any], translated_from: Mapping[str, str] = {}) -> None:
        """`translated_from` has the caller's names for those fields of `sent` that another API's parser has made."""
        self.values = {name: _as_int(value) for name, value in sent.items()}
        self.sent_as: dict[str, str] = {}  # our name -> the caller's
        self._reject_unsupported()
        self._rename()
        with with_aliased_errors(self.sent_as):
            self._gather_guides()
            self._unpack_lists()
            self._translate_samplers()
        self.translated_from = translated_from

    @property
    def callers_names(self) -> dict[str, str]:
        """By the name that an error may have for a field, the caller's."""
        translated = self.translated_from
        return {**translated, **{ours: translated.get(name, name) for ours, name in self.sent_as.items()}}

    def set_guide(self, name: str, value: Any, sent_as: str) -> None:
        for other in GUIDES:
            if other in self.values and (other, self.values[other]) != (name, value):
                first = self.sent_as.get(other, other)
                raise InvalidRequestError(f"{first} and {sent_as} are set, and only one constraint can hold", sent_as)
        self.values[name], self.sent_as[name] = value, sent_as

    def _reject_unsupported(self) -> None:
        if isinstance(target := self.values.get("adaptive_target"), int | float) and target < 0:
            self.values["adaptive_target"] = 0  # any negative value turns it off
        for name, neutral in _UNSUPPORTED.items():
            if name in self.values and (value := self.values.pop(name)) not in neutral:
                allowed = f", or set it to {neutral[0]!r}" if neutral else ""
                hint = f"Use {_REPLACED_BY[name]} instead" if name in _REPLACED_BY else f"Leave it out{allowed}"
                message = f"{name} is not supported, and is set to {reprlib.repr(value)}. {hint}."
                raise InvalidRequestError(message, name)

    def _rename(self) -> None:
        for ours, names in _ALIASES.items():
            given = [(name, self.values.pop(name)) for name in names if name in self.values]
            for name, value in reversed(given):
                if ours == "max_tokens" and (value == -1 or (value == -2 and name.endswith("_predict"))):
                    self.values.setdefault(ours, None)  # no limit, unless another name sets one
                elif ours == "stop" and value in ([], ""):
                    self.values.setdefault(ours, [])  # unlike an unset field, it overrides the model's stop strings
                elif value not in ([], ""):
                    self.values[ours], self.sent_as[ours] = value, name

    def _gather_guides(self) -> None:
        values = self.values
        given = {name: values.pop(name) for name in (*GUIDES, *_GUIDE_NAMES) if name in values}
        if isinstance(kinds := values.get("structured_outputs"), dict):
            values["structured_outputs"] = {name: each for name, each in kinds.items() if each not in (None, False)}
        nested = convert({name: values.pop(name, None) for name in _Guides.__struct_fields__}, _Guides)
        for name, value in given.items():
            if value != "" or name == "guided_regex":
                self.set_guide(_GUIDE_NAMES.get(name, name), value, name)
        if outputs := nested.structured_outputs:
            for kind in ("json", "regex", "choice", "grammar"):
                if (value := getattr(outputs, kind)) is not None:
                    self.set_guide(f"guided_{kind}", value, "structured_outputs")
            if outputs.json_object:
                self.set_guide("guided_json", {"type": "object"}, "structured_outputs")
        if (form := nested.response_format) and form.type != "text":
            schema = form.json_schema.schema if form.json_schema else form.schema
            if schema is None and form.type == "json_schema":
                raise InvalidRequestError("response_format has the type json_schema, and no schema", "response_format")
            self.set_guide("guided_json", {"type": "object"} if schema is None else schema, "response_format")
            if form.strict or (form.json_schema and form.json_schema.strict):
                values["guided_json_strict"] = True

    def _unpack_lists(self) -> None:
        values = self.values
        for name in _LISTS:
            if isinstance(text := values.get(name), str):
                values[name] = _parse_list(name, text)
        if isinstance(bias := values.get("logit_bias"), str):
            values["logit_bias"] = bias = parse_embedded("logit_bias", bias) if bias.startswith(("{", "[")) else bias
        if isinstance(bias, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in bias):
            values["logit_bias"] = {str(_as_int(key)): -100 if value is False else value for key, value in bias}
        for name in (*_ID_LISTS, "sampler_priority", "tokens", "prompt"):
            if isinstance(items := values.get(name), list):
                values[name] = [list(map(_as_int, each)) if isinstance(each, list) else _as_int(each) for each in items]

    def _translate_samplers(self) -> None:
        values = self.values
        if values.pop("do_sample", True) is False:
            values["temperature"] = 0
        low, high, spread = (values.pop(f"dynatemp_{name}", None) for name in ("low", "high", "range"))
        is_dynamic, middle = values.pop("dynamic_temperature", None), values.get("temperature", 1)
        if is_dynamic is False:
            values |= {"dynatemp_min": 0, "dynatemp_max": 0}
        elif is_dynamic and low is not None and high is not None:
            self.values = {"dynatemp_min": low, "dynatemp_max": high} | values
        elif spread:
            if not all(isinstance(each, int | float) and 0 <= each <= 1e5 for each in (spread, middle)):
                message = f"dynatemp_range and temperature must be 0 to 100000, not {reprlib.repr((spread, middle))}"
                raise InvalidRequestError(message, "dynatemp_range")
            self.values = {"dynatemp_min": max(0, middle - spread), "dynatemp_max": middle + spread} | values
        self._translate_priority()

    def _translate_priority(self) -> None:
        stages = self.values.get("sampler_priority")
        if not (isinstance(stages, list) and all(isinstance(each, str) for each in stages)):
            return
        if not _WEBUI_STAGES.keys().isdisjoint(stages):
            stages = [stage for name in stages if (stage := _WEBUI_STAGES.get(name, name)) is not None]
            if self.values.get("temperature_last") is True:  # there, it applies on top of the order
                stages.sort(key=lambda stage: stage == "temperature")
            self.values["sampler_priority"] = stages


@contextlib.contextmanager
def with_aliased_errors(sent_as: Mapping[str, str]) -> Iterator[None]:
    """Rewrite a validation error to use the caller's name for the field."""
    try:
        yield
    except InvalidRequestError as error:
        if (sent := sent_as.get(error.param or "")) is None:
            raise
        raise type(error)(re.sub(rf"\b{error.param}\b", sent, str(error)), sent) from None


def _as_int(value: Any) -> Any:
    """Convert a whole float to an int: many languages write 4 as 4.0."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _parse_list(name: str, text: str) -> list[Any]:
    """Parse a list sent as a string: JSON, comma-separated, or a single item."""
    try:
        items = parse_embedded(name, text) if text.lstrip().startswith("[") else None
    except InvalidRequestError:
        if name != "stop":  # any text is a stop string
            raise
        items = None
    if items is not None and (name != "stop" or (items and all(isinstance(each, str) for each in items))):
        return list(items)
    if name not in _COMMA_LISTS:
        return [text]
    if name == "dry_sequence_breakers":
        return text.split(",")
    words = (word for word in re.split(r"[,\s]+", text) if word)
    return [int(word) if re.fullmatch(r"-?[0-9]{1,20}", word) else word for word in words]
