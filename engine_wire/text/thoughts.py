"""Where a reply's thought begins and ends, as the client's parser and the ranks' samplers need to know it."""

from typing import Literal

from msgspec import Struct

# Where a prompt leaves the model: free to open a thought, at the start of one, in the middle of one, not expected to
# think, or in the middle of its answer.
Phase = Literal["may_think", "opened", "thinking", "closed", "answering"]


class ReasoningFormat(Struct, frozen=True):
    """A family's markers. Of several spellings, the first is the usual one."""

    starts: tuple[str, ...]
    ends: tuple[str, ...]
    answer_start: str = ""  # these two enclose the answer that follows a thought
    answer_end: str = ""
    padding: str = "\r\n"  # the characters that are dropped between a thought and its answer
    has_channels: bool = False  # a reply is a series of messages, and each needs a header, as in gpt-oss

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self.starts, *self.ends, self.answer_start, self.answer_end)))


class ReasoningPlan(Struct, frozen=True):
    """How to find the thought in the reply to one prompt."""

    form: ReasoningFormat
    phase: Phase


class ThoughtState(Struct, frozen=True, array_like=True):
    """A state of the automaton that follows a reply token by token, however its markers are split into tokens."""

    is_thinking: bool
    moves: dict[int, int]  # by token, the next state
    otherwise: int  # the next state after any other token
    closers: tuple[int, ...] = ()  # in a thought, the tokens that lead on to the end marker, the best first
    reopeners: tuple[int, ...] = ()  # those that would begin another thought, which a spent budget forbids
    # With a grammar that applies after the thought:
    overruns: tuple[int, ...] = ()  # the tokens that end the thought and hold the start of the answer too
    offers: tuple[int, ...] = ()  # those that the model may choose against the grammar, such as the start marker
    lead_ins: frozenset[int] = frozenset()  # those of them after which the grammar begins
    needs_header: bool = False  # only the offers may come


class ThoughtRules(Struct, frozen=True):
    """What a rank needs to hold a thought to its budget, and to keep a grammar out of it."""

    automaton: bytes  # a list of ThoughtState in MessagePack, which ranks decode once for all requests
    first_state: int
    delays_grammar: bool
