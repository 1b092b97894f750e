"""gpt-oss: a Harmony message to=functions.f, whose text is the JSON. The reasoning parser takes other messages.

The model names the recipient after the channel, and its template before.
"""

import re
from dataclasses import replace

from ..call_format import NAME, NAME_CHARACTERS, SAMPLE_NAME, CallFormat
from ..output import Output
from ..scanner import Reading, Scanner

_RECIPIENT, _CHANNEL = "to=functions.", "<|channel|>"
_COMMENTARY = f"{_CHANNEL}commentary"
_WORD = re.compile("[a-z]+")


class _Harmony(CallFormat):
    def read(self, scanner: Scanner, output: Output) -> Reading[bool]:
        output.follows_marker = True  # any message with a recipient is a call
        return super().read(scanner, output)

    def read_head(self, scanner: Scanner) -> Reading[str]:
        word = yield from scanner.take_all(NAME_CHARACTERS)
        name = word if "".join(scanner.held).endswith(_RECIPIENT + word) else ""  # otherwise it is a channel
        while True:
            yield from scanner.skip_space()
            match (yield from scanner.accept("<|message|>", "to=", _CHANNEL, "<|constrain|>")):
                case "<|message|>":
                    return name
                case "to=":
                    name = (yield from scanner.take_all(NAME_CHARACTERS)).removeprefix("functions.")
                case "<|channel|>" | "<|constrain|>":
                    yield from scanner.take_all(_WORD)
                case _ if not (yield from scanner.accept("json", "code")):
                    return ""


_AS_IN_TEMPLATE = _Harmony(
    name="openai",
    written_as=rf"to=functions\.{SAMPLE_NAME}\s*<\|",
    begin=f" {_RECIPIENT}",
    head=f"{NAME}{_COMMENTARY} json<|message|>",
    between=f"<|call|><|start|>assistant {_RECIPIENT}",
    end="",  # <|call|> is an end-of-sequence token
    openers=(_RECIPIENT, _CHANNEL),
    closers=("<|start|>assistant", "<|end|>", "<|call|>"),
    tokens=(_CHANNEL, "<|constrain|>", "<|message|>"),
    answer_begin=f"{_CHANNEL}final<|message|>",
    is_single=True,
)
_AS_BY_MODEL = replace(
    _AS_IN_TEMPLATE, begin=f"{_COMMENTARY} {_RECIPIENT}", head=f"{NAME} <|constrain|>json<|message|>"
)
GPT_OSS = replace(_AS_IN_TEMPLATE, variants=(_AS_BY_MODEL,))
