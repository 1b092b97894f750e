"""How a request is sampled and when it ends. Each field is also a field of the HTTP body."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from engine_wire.errors import InvalidRequestError
from engine_wire.fields import MAX_INT, about, convert, to_plain

MAX_LOGPROBS = 20
# The engine matches stop strings inside its loop, so their number and length are bounded.
MAX_STOP_STRINGS = 256
MAX_STOP_BYTES = 16_384


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    temperature: Annotated[
        Annotated[float, Meta(ge=0, le=1e6)], about("Divides the logits. 0 always takes the likeliest token.")
    ] = 1.0
    top_k: Annotated[
        Annotated[int, Meta(ge=-1, le=MAX_INT)], about("Keep this many likeliest tokens. 0 and -1 keep all.")
    ] = 0
    top_p: Annotated[
        Annotated[float, Meta(ge=0, le=1)], about("Then keep the fewest tokens that hold this much probability.")
    ] = 1.0
    seed: Annotated[
        Annotated[int, Meta(ge=-MAX_INT - 1, le=MAX_INT)] | None,
        about("The same seed gives the same tokens. Unset or -1 takes a random one."),
    ] = None
    max_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_INT)] | None,
        about("Most tokens to generate. None, the default for chat over HTTP, allows the rest of the context."),
    ] = 16
    stop: Annotated[
        Annotated[tuple[str, ...], Meta(max_length=MAX_STOP_STRINGS)] | str | None,
        about("Text that ends the output and is left out of it: up to 256 strings, of 16 KiB in all."),
    ] = None
    ignore_eos: Annotated[bool, about("Keep generating after an end-of-sequence token.")] = False
    logprobs: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None,
        about("Report each token's log-probability under the raw model, and this many likeliest tokens."),
    ] = None

    def checked(self) -> "SamplingParams":
        """A copy whose fields have their declared types and ranges, which the constructor does not check."""
        params = convert(to_plain(msgspec.structs.asdict(self)), SamplingParams)
        try:
            num_bytes = sum(map(len, params.stop_bytes()))
        except UnicodeEncodeError:
            raise InvalidRequestError("stop holds text that is not valid Unicode", "stop") from None
        if num_bytes > MAX_STOP_BYTES:
            raise InvalidRequestError(f"stop holds {num_bytes} bytes, over the limit of {MAX_STOP_BYTES}", "stop")
        return params

    def stop_bytes(self) -> tuple[bytes, ...]:
        """The stop strings in UTF-8, less empty ones."""
        strings = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        return tuple(string.encode() for string in strings if string)
