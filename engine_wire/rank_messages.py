"""Messages between the engine and its ranks. Each carries the epoch, and each command gets one answer."""

from msgspec import Struct

from engine_wire.faults import PlannedFault
from engine_wire.sampling_params import SamplingParams


class Row(Struct, frozen=True, array_like=True, gc=False):
    """Some tokens of one sequence: a chunk of its prompt, or the token sampled last."""

    request_id: str
    start: int  # the position of the first token; the cache holds everything before it
    token_ids: tuple[int, ...]
    block_ids: tuple[int, ...]  # its table, after the blocks that are kept
    sampling: SamplingParams | None  # set when these tokens end the sequence so far
    choice: int = 0  # which of the request's choices or beams
    num_kept_blocks: int = 0  # this much of its table is as in the plan before

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class Sample(Struct, frozen=True, array_like=True, gc=False):
    token_id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()


class Move(Struct, frozen=True, array_like=True, gc=False):
    """A copy of one block. The ids of swap space follow those of the cache."""

    source: int
    target: int


class AllocateCache(Struct, frozen=True, tag="allocate-cache"):
    epoch: int
    num_blocks: int
    num_swap_blocks: int


class StepPlan(Struct, frozen=True, tag="plan"):
    """One step: the moves in order, and then any rows. Running it twice is the same as running it once."""

    epoch: int
    step: int
    rows: tuple[Row, ...]
    moves: tuple[Move, ...] = ()
    faults: tuple[PlannedFault, ...] = ()


class Answer(Struct, frozen=True):
    epoch: int
    rank: int


class Loaded(Answer, frozen=True, tag="loaded"):
    device_bytes_for_cache: int | None  # None on CPU, where ranks share the host's memory


class CacheAllocated(Answer, frozen=True, tag="cache-allocated"):
    pass


class StepDone(Answer, frozen=True, tag="step-done"):
    samples: dict[int, Sample | str]  # by row, for this rank's share: a token, or what is wrong with the row
    busy_s: float = 0.0  # in the forward pass, outside collectives


class RankFailed(Answer, frozen=True, tag="failed"):
    error: str
    traceback: str
    in_collective: bool  # then the cause may be a peer
    is_out_of_memory: bool = False


ToRank = AllocateCache | StepPlan
FromRank = Loaded | CacheAllocated | StepDone | RankFailed
