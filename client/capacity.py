"""Whether a request could finish if it had the engine to itself."""

import bisect
from dataclasses import dataclass

from engine_wire.errors import InvalidRequestError
from engine_wire.sampling_params import SamplingParams

MAX_ANSWER_ENTRIES = 2**21  # tokens and their alternatives, in an answer with several choices
MAX_TABLE_ENTRIES = 2**21  # the engine handles each when a request forks, and others wait meanwhile


@dataclass(frozen=True)
class Capacity:
    max_model_len: int
    max_num_seqs: int
    num_blocks: int
    block_size: int

    def grant(self, prompt_len: int, params: SamplingParams, prompt_field: str = "prompt") -> int:
        """Return its max_tokens, which if unset is all that fits, or raise an error with the numbers."""
        room = self.max_model_len - prompt_len
        wanted = max(1, params.min_tokens or 0) if params.max_tokens is None else params.max_tokens
        length_field = "min_tokens" if params.max_tokens is None and params.min_tokens else "max_tokens"
        if room < wanted:
            asked = f"at least {wanted}" if params.max_tokens is None else wanted
            raise InvalidRequestError(
                f"The context holds {self.max_model_len} tokens, but the prompt has {prompt_len} and {length_field} "
                f"asks for {asked} more. Shorten one of them.",
                prompt_field if room < 1 else length_field,
            )
        width_field = params.width_field
        if params.width > self.max_num_seqs:
            raise InvalidRequestError(
                f"{width_field} is {params.width}, and at most {self.max_num_seqs} sequences run at once "
                "(--max-num-seqs).",
                width_field,
            )
        if (num_entries := (params.width - 1) * (prompt_len // self.block_size)) > MAX_TABLE_ENTRIES:
            raise InvalidRequestError(
                f"With {width_field} {params.width}, the prompt's blocks would be shared {num_entries} times, and the "
                f"limit is {MAX_TABLE_ENTRIES}. Lower {width_field}, or raise --block-size.",
                width_field,
            )
        lengths = range(1, max(room, 1) + 1)  # even for no output, each choice computes the prompt's last token
        most = bisect.bisect(lengths, self.num_blocks, key=lambda n: self._blocks(prompt_len, n, params))
        if most < (wanted := max(wanted, 1)):
            raise InvalidRequestError(
                f"With {width_field} {params.width}, a prompt of {prompt_len} tokens and max_tokens {wanted} need "
                f"{self._blocks(prompt_len, wanted, params)} blocks of {self.block_size} tokens, and the KV cache "
                f"has {self.num_blocks}. Lower {width_field}" + (f", or max_tokens to {most}." if most else "."),
                "max_tokens" if most else width_field,
            )
        if params.width > 1:
            most = min(most, MAX_ANSWER_ENTRIES // (params.width * (1 + (params.logprobs or 0))))
        return most if params.max_tokens is None else params.max_tokens

    def _blocks(self, prompt_len: int, max_tokens: int, params: SamplingParams) -> int:
        """Choices share only the prompt. Beams may share all but their last blocks, so for them it is the least."""
        length = prompt_len + max_tokens - 1  # the last token is never computed
        shared = ((length if params.use_beam_search else prompt_len) - 1) // self.block_size
        return shared + params.width * (-(-length // self.block_size) - shared)
