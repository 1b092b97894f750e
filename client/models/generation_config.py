"""Default sampling parameters from generation_config.json, for the fields that a request leaves unset."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from engine_wire.errors import InvalidRequestError
from engine_wire.options.sampler_settings import CUTOFF_UNIT
from engine_wire.options.sampling_params import SamplingParams

from ..inputs.token_rules import check_token_ids
from ..telemetry.log import log

_FIELD_OF = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")},
    **{name: name for name in ("repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size")},
    "suppress_tokens": "custom_token_bans",
    "bad_words_ids": "custom_token_bans",
    "sequence_bias": "logit_bias",
    "stop_strings": "stop",
    "min_new_tokens": "min_tokens",
    "max_new_tokens": "max_tokens",
}
# Settings that change transformers' output and are not applied here, each with the value that changes nothing.
_NOT_APPLIED: dict[str, Any] = {
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "watermarking_config", "top_h"]),
    **{name: [] for name in ("begin_suppress_tokens", "exponential_decay_length_penalty", "force_words_ids")},
    **dict.fromkeys(["num_beams", "guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["min_length", "penalty_alpha", "encoder_no_repeat_ngram_size"], 0),
}


class GenerationDefaults:
    def __init__(self, generation_config: dict[str, Any], vocab_size: int) -> None:
        """Skip an invalid or unsupported value with a warning, since the model can be served without it."""
        given = generation_config | ({"temperature": 0} if generation_config.get("do_sample") is False else {})
        self._values: dict[str, Any] = {}
        for name, field in _FIELD_OF.items():
            if given.get(name) is not None:
                try:
                    self._take(field, _as_field(name, given[name]), vocab_size)
                except InvalidRequestError as error:
                    log.warning("Ignoring %s in generation_config.json: %s", name, error)
        for name, neutral in _NOT_APPLIED.items():
            if given.get(name) not in (None, neutral):
                log.warning("Ignoring %s in generation_config.json: it is not supported as a default", name)
        if self._values:  # a copy, since the log's thread may format it after the next line
            log.info("Fields that a request leaves unset take the model's values: %s", self._values)
        self.max_tokens: int | None = self._values.pop("max_tokens", None)

    def fill(self, params: SamplingParams) -> SamplingParams:
        """Fill the unset fields, except for beam search, which uses the raw logprobs."""
        if params.use_beam_search:
            return params
        return replace(params, **{name: value for name, value in self._values.items() if getattr(params, name) is None})

    def _take(self, field: str, given: Any, vocab_size: int) -> None:
        value = getattr(SamplingParams.parse({"max_tokens": None, field: given}), field)
        if field in ("custom_token_bans", "logit_bias"):
            check_token_ids(value, vocab_size, field)
        if field == "custom_token_bans":
            value = self._values.get(field, ()) + value
        # transformers' cutoffs are plain probabilities.
        self._values[field] = value / CUTOFF_UNIT if field.endswith("_cutoff") else value


def _as_field(name: str, value: Any) -> Any:
    """Convert the two settings that list token sequences, since our fields take single tokens."""
    if name == "bad_words_ids":
        return [token_id for token_id, _ in _single_tokens(name, value)]
    if name == "sequence_bias":
        return {str(token_id): bias for token_id, bias in _single_tokens(name, value)}
    return value


def _single_tokens(name: str, entries: Any) -> Iterator[tuple[int, Any]]:
    """Yield each entry's token, with its bias if it has one."""
    for entry in entries if isinstance(entries, list) else [entries]:
        match entry:
            case [int(token_id)]:
                yield token_id, None
            case [[int(token_id)], bias]:
                yield token_id, bias
            case _:
                log.warning("Ignoring %.100r in %s of generation_config.json: it is no single token", entry, name)
