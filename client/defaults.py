"""The model's own sampling settings, from generation_config.json, for the fields that a request leaves unset."""

from typing import Any

from msgspec.structs import replace

from client.log import log
from engine_wire.errors import InvalidRequestError
from engine_wire.sampler_settings import CUTOFF_UNIT
from engine_wire.sampling_params import SamplingParams

_FIELD_OF = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")},
    **{name: name for name in ("repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size")},
    "suppress_tokens": "custom_token_bans",
    "min_new_tokens": "min_tokens",
    "max_new_tokens": "max_tokens",
}


class Defaults:
    def __init__(self, generation_config: dict[str, Any]) -> None:
        """A wrong value is left out with a warning: the model can be served without it."""
        given = generation_config | ({"temperature": 0} if generation_config.get("do_sample") is False else {})
        self._values: dict[str, Any] = {}
        for name, field in _FIELD_OF.items():
            if given.get(name) is not None:
                try:
                    value = getattr(SamplingParams.parse({"max_tokens": None, field: given[name]}), field)
                except InvalidRequestError as error:
                    log.warning("Ignoring %s in generation_config.json: %s", name, error)
                else:  # transformers' cutoffs are plain probabilities
                    self._values[field] = value / CUTOFF_UNIT if field.endswith("_cutoff") else value
        if self._values:
            log.info("Fields that a request leaves unset take the model's values: %s", self._values)
        self.max_tokens: int | None = self._values.pop("max_tokens", None)

    def fill(self, params: SamplingParams) -> SamplingParams:
        """A beam search takes none, since it follows the raw model."""
        if params.use_beam_search:
            return params
        return replace(params, **{name: value for name, value in self._values.items() if getattr(params, name) is None})
