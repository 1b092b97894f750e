"""Renders a completion, whole or as chunks."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from engine_wire.text.output_bytes import OutputBytes
from engine_wire.text.token_table import TokenTable

from ....outputs.results import TokenLogprob
from ..choice_renderer import ChoiceRenderer
from ..events import Folded
from ..plan import ResponsePlan
from ..renderer import Json, Names


class CompletionRenderer(ChoiceRenderer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, plan: ResponsePlan, table: TokenTable, names: Names) -> None:
        super().__init__(plan, table, names)
        self._output_bytes = OutputBytes(table.vocabulary, plan.params)
        self._ends: dict[int, tuple[int, int | None]] = {}  # by choice: its characters so far, and its last token

    def choice(self, index: int, part: Folded) -> Json:
        prompt, logprobs = self.plan.prompts[index // self.plan.params.n], None
        if self.plan.params.logprobs is not None:
            self._ends.setdefault(index, (len(prompt.echo), None))
            logprobs = self._logprobs(part.logprobs, self._offsets(index, part.token_ids))
            if part.prompt_logprobs and self.plan.common.echo:
                echoed = self._echoed_logprobs(prompt.token_ids[0], prompt.echo, part.prompt_logprobs)
                logprobs = {name: echoed[name] + values for name, values in logprobs.items()}
        return {"text": part.text, "logprobs": logprobs} | self.prompt_logprobs(part.prompt_logprobs)

    def _logprobs(self, entries: Sequence[TokenLogprob], offsets: Iterable[int]) -> dict[str, list[Any]]:
        count = self.plan.params.logprobs
        return {
            "tokens": [entry.token for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{each.token: each.logprob for each in (*entry.top[:count], entry)} for entry in entries],
            "text_offset": list(offsets),
        }

    def _echoed_logprobs(self, first: int, echo: str, scored: list[TokenLogprob | None]) -> dict[str, list[Any]]:
        entries = [TokenLogprob(first, self.table.prompt_token_bytes[first], 0.0), *filter(None, scored)]
        logprobs = self._logprobs(entries, self._offsets_in(echo.encode(), entries))
        logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return logprobs

    def _offsets(self, index: int, token_ids: list[int]) -> Iterator[int]:
        for token_id in token_ids:
            offset, previous_id = self._ends[index]
            self._ends[index] = offset + _num_characters(self._output_bytes.piece(previous_id, token_id)), token_id
            yield offset

    def _offsets_in(self, text: bytes, entries: list[TokenLogprob]) -> Iterator[int]:
        """Yield each token's offset in `text`. The tokenizer may have added a special token or a leading space."""
        at = offset = 0
        for entry in entries:
            yield offset
            piece = entry.token_bytes
            if not text.startswith(piece, at):
                piece = self.table.vocabulary.token_bytes[entry.token_id].removeprefix(b" ")
            offset += _num_characters(text[at : at + len(piece)])
            at += len(piece)


def _num_characters(piece: bytes) -> int:
    """Count the characters whose first byte is in `piece`."""
    return sum(byte & 0xC0 != 0x80 for byte in piece)
