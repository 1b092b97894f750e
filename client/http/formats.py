"""The JSON of a choice, for completions and for chat, whole and streamed."""

from collections import Counter
from typing import Any, Protocol

from client.results import CompletionOutput, Delta, TokenLogprob

Json = dict[str, Any]


class Format(Protocol):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def opening_choices(self, count: int) -> list[Json]: ...

    def choice(self, index: int, part: CompletionOutput | Delta) -> Json: ...


class CompletionFormat:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self) -> None:
        self._offsets: Counter[int] = Counter()

    def opening_choices(self, count: int) -> list[Json]:
        return []

    def choice(self, index: int, part: CompletionOutput | Delta) -> Json:
        logprobs = None if part.logprobs is None else self._logprobs(index, part.logprobs)
        return {"index": index, "text": part.text, "logprobs": logprobs, "finish_reason": part.finish_reason}

    def _logprobs(self, index: int, entries: list[TokenLogprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[index])
            # A character counts with the token that holds its first byte.
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in entry.token_bytes)
        return {
            "tokens": [entry.token for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{each.token: each.logprob for each in (*entry.top, entry)} for entry in entries],
            "text_offset": offsets,
        }


class ChatFormat:
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening_choices(self, count: int) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None} for index in range(count)]

    def choice(self, index: int, part: CompletionOutput | Delta) -> Json:
        logprobs = None
        if part.logprobs is not None:
            entries = [_token(entry) | {"top_logprobs": list(map(_token, entry.top))} for entry in part.logprobs]
            logprobs = {"content": entries}
        if isinstance(part, Delta):
            content = {"delta": {"content": part.text}}
        else:
            content = {"message": {"role": "assistant", "content": part.text}}
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": part.finish_reason}


def _token(entry: TokenLogprob) -> Json:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.token_bytes)}
