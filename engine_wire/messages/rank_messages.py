"""Messages between the engine and its ranks. Each carries the epoch, and each command gets one answer."""

from msgspec import Struct

from engine_wire.faults.injection import PlannedFault
from engine_wire.messages.row_results import RowResult, SequenceState
from engine_wire.model.images import Image
from engine_wire.options.sampling_params import SamplingParams


class TokenRules(Struct, frozen=True, omit_defaults=True):
    """What the client has made of a request's text fields, so that a rank need not tokenize."""

    grammar: str | None = None  # it has compiled once, in a process where that could do no harm
    dry_breaker_ids: tuple[int, ...] = ()
    banned_sequences: tuple[tuple[int, ...], ...] = ()


class SamplingMetadata(Struct, frozen=True, omit_defaults=True):
    """What ranks need to know of a request to sample for it."""

    params: SamplingParams
    rules: TokenRules = TokenRules()
    eos_token_ids: frozenset[int] = frozenset()
    reads_history: bool = False
    prompt_token_ids: tuple[int, ...] = ()  # only if it does, or they are scored


class Row(Struct, frozen=True, array_like=True, gc=False, omit_defaults=True):
    """Some tokens of one sequence: a chunk of its prompt, or the token sampled last.

    A row with no tokens stores one image for cross-attention. Its start is negative, and such rows end the plan.
    """

    request_id: str
    start: int  # the position of the first token; the cache holds everything before it
    token_ids: tuple[int, ...]
    block_ids: tuple[int, ...]  # its table, after the blocks that are kept
    samples: bool = False  # these tokens end the sequence so far
    choice: int = 0  # which of the request's choices or beams
    num_kept_blocks: int = 0  # this much of its table is as in the plan before. If 0, ranks may know nothing of it.
    output: tuple[int, ...] = ()  # then this is all its output so far, if a sampler reads that
    state: SequenceState | None = None  # as last committed
    scored: tuple[int, int] | None = None  # the start and end of the positions whose next token is to be scored
    adapter: int | None = None  # its offset in the store. A plan's rows are sorted by it.
    images: tuple[Image, ...] = ()  # to be encoded now
    attended: tuple[tuple[int, int], ...] = ()  # the position and tiles of each image at the start of its table

    @property
    def end(self) -> int:
        return self.start + (len(self.token_ids) or self.images[0].num_slots)

    @property
    def cost(self) -> int:
        """Against the step's budget."""
        return len(self.token_ids) + (sum(image.cost for image in self.images) if self.images else 0)


class BlockCopy(Struct, frozen=True, array_like=True, gc=False):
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
    block_copies: tuple[BlockCopy, ...] = ()
    faults: tuple[PlannedFault, ...] = ()
    sampling_metadata: dict[str, SamplingMetadata] = {}  # by request, for each row that keeps no blocks


class RankReply(Struct, frozen=True):
    epoch: int
    rank: int


class Loaded(RankReply, frozen=True, tag="loaded"):
    device_bytes_for_cache: int | None  # None on CPU, where ranks share the host's memory


class CacheAllocated(RankReply, frozen=True, tag="cache-allocated"):
    pass


class StepDone(RankReply, frozen=True, tag="step-done"):
    results: dict[int, RowResult]  # by row index, for the rows that this rank owns
    busy_s: float = 0.0  # in the forward pass, outside collectives


class RankFailed(RankReply, frozen=True, tag="failed"):
    error: str
    traceback: str
    in_collective: bool  # then the cause may be a peer
    is_out_of_memory: bool = False


ToRank = AllocateCache | StepPlan
FromRank = Loaded | CacheAllocated | StepDone | RankFailed
