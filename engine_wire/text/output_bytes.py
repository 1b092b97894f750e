"""Output tokens as bytes, shared by the engine and the client's detokenizer."""

from engine_wire.messages.client_messages import Vocabulary
from engine_wire.options.sampling_params import SamplingParams


class OutputBytes:
    def __init__(self, vocabulary: Vocabulary, params: SamplingParams) -> None:
        self._token_bytes = vocabulary.token_bytes
        self._shown = {} if params.skip_special_tokens else vocabulary.special_bytes
        special = vocabulary.special_bytes
        self._preserved = {each: special[each] for each in params.preserved_token_ids or () if each in special}
        self._gap = b" " if params.spaces_between_special_tokens else b""

    def piece(self, previous_id: int | None, token_id: int) -> bytes:
        """Return the bytes that a token adds to the text."""
        if token_id in self._preserved:
            return self._preserved[token_id]
        if token_id not in self._shown and previous_id not in self._shown:
            return self._token_bytes[token_id]
        gap = b"" if previous_id is None or previous_id in self._preserved else self._gap
        return gap + self._shown.get(token_id, self._token_bytes[token_id])

    def text(self, token_ids: list[int]) -> bytes:
        return b"".join(map(self.piece, [None, *token_ids], token_ids))
