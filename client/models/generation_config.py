"""Default sampling parameters from generation_config.json, for the fields that a request leaves unset."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from engine_wire.errors import InvalidRequestError, StartupError
from engine_wire.options.config import EngineConfig
from engine_wire.options.fields import suggestion
from engine_wire.options.sampler_settings import CUTOFF_UNIT
from engine_wire.options.sampling_params import SamplingParams

from ..inputs.token_rules import check_token_ids
from ..telemetry.log import log
from .files import ModelFiles

_OVERRIDE = "--override-generation-config"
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


def operators_generation_config(config: EngineConfig) -> dict[str, Any]:
    """Return the settings that the operator chose: those of a --generation-config folder, under the overrides."""
    stored: dict[str, Any] = {}
    if config.generation_config not in ("auto", "vllm"):
        path = Path(os.path.expanduser(config.generation_config))
        try:
            text = (path if path.is_file() else path / "generation_config.json").read_text("utf-8-sig")
            stored = msgspec.json.decode(text, type=dict[str, Any])
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise StartupError(
                f"--generation-config is neither auto, vllm nor a folder with a valid generation_config.json: {error}"
            ) from None
    return stored | (config.override_generation_config or {})


class GenerationDefaults:
    def __init__(self, generation_config: dict[str, Any], vocab_size: int, chosen: Collection[str] = ()) -> None:
        """Skip an invalid or unsupported value with a warning. An invalid one that the operator has `chosen` raises."""
        has_chosen_sampling = "temperature" in chosen and "do_sample" not in chosen
        is_greedy = generation_config.get("do_sample") is False and not has_chosen_sampling
        given = generation_config | ({"temperature": 0} if is_greedy else {})
        self._values: dict[str, Any] = {}
        for name, field in _FIELD_OF.items():
            if given.get(name) is not None:
                try:
                    self._take(field, _as_field(name, given[name]), vocab_size)
                except InvalidRequestError as error:
                    if name in chosen:
                        raise StartupError(f"Invalid {name} in {_OVERRIDE}: {error}") from None
                    log.warning("Ignoring %s in generation_config.json: %s", name, error)
        for name, neutral in _NOT_APPLIED.items():
            if given.get(name) not in (None, neutral):
                source = _OVERRIDE if name in chosen else "generation_config.json"
                log.warning("Ignoring %s in %s: it is not supported as a default", name, source)
        if self._values:  # a copy, since the log's thread may format it after the next line
            log.info("Fields that a request leaves unset take the model's values: %s", dict(self._values))
        self.max_tokens: int | None = self._values.pop("max_tokens", None)
        self._token_cap: int | None = None

    @classmethod
    def read(cls, files: ModelFiles, config: EngineConfig, vocab_size: int) -> "GenerationDefaults":
        """As in vLLM, the model's max_new_tokens is a default, and the operator's is also a limit."""
        models = files.read_settings("generation_config.json") if config.generation_config == "auto" else {}
        operators, overrides = operators_generation_config(config), config.override_generation_config or {}
        for name in sorted(overrides.keys() - {*_FIELD_OF, *_NOT_APPLIED, "do_sample", "eos_token_id"}):
            log.warning("Ignoring %s in %s: it is no sampling default.%s", name, _OVERRIDE, suggestion(name, _FIELD_OF))
        defaults = cls(models | operators, vocab_size, overrides)
        defaults._token_cap = defaults.max_tokens if "max_new_tokens" in operators else None
        return defaults

    def fill(self, params: SamplingParams) -> SamplingParams:
        """Fill the unset fields, except for beam search, which uses the raw logprobs. Apply the limit on tokens."""
        if not params.use_beam_search:
            unset = {name: value for name, value in self._values.items() if getattr(params, name) is None}
            params = replace(params, **unset)
        if cap := self._token_cap:
            counts = {"max_tokens": params.max_tokens, "min_tokens": params.min_tokens}
            params = replace(params, **{name: cap for name, count in counts.items() if count and count > cap})
        return params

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
