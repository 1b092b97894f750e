"""A request inside the engine: sequences that share a prompt, and are admitted, preempted and removed together.

What they have in common is computed once, when they first run and after a recompute alike. They stand in
a line, sorted by their tokens. The first starts alone, and each of the others branches off the one
before it, when that has computed all that they share.
"""

import enum
import itertools
import operator
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace

from engine_proc.core.kv_cache.block_hashes import root_key
from engine_proc.core.kv_cache.manager import KvCacheManager
from engine_proc.core.scheduler.prompt import Prompt
from engine_proc.core.scheduler.sequence import Sequence
from engine_proc.core.scheduler.stop_checker import Finish, StopChecker
from engine_wire.messages.client_messages import Output, Request, Vocabulary
from engine_wire.messages.rank_messages import SamplingMetadata
from engine_wire.messages.row_results import (
    PromptLogprob,
    Sample,
    Sampled,
    SequenceState,
)
from engine_wire.options.sampling_params import TEXT_FIELDS


class GroupStatus(enum.Enum):
    WAITING = enum.auto()
    RUNNING = enum.auto()
    SWAPPED = enum.auto()


class SequenceGroup(ABC):
    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self.request = request
        self.request_id = request.request_id
        self.adapter = request.adapter_offset
        self.metadata = sampling_metadata_of(request, vocabulary.eos_token_ids)
        self.sequences: list[Sequence] = []  # those that have started; empty once it has ended
        self.forks: deque[tuple[int, Sequence]] = deque()  # the others, each with where it branches off
        self.num_seqs = 0  # of --max-num-seqs
        self.has_run = False
        self._num_cached_tokens = 0  # of the prompt, when it first ran
        self._prompt, self._root_key = Prompt(request), root_key(request)
        self._stop_checker = StopChecker(request.params, vocabulary)

        # The scheduler's.
        self.status = GroupStatus.WAITING
        self.priority_key = (0, 0)  # lower goes first. The second number counts arrivals.
        self.num_blocks_to_run = 0  # while it does not
        self.has_made_room = False  # and waits for those blocks to be swapped out

    @abstractmethod
    def append(self, sequence: Sequence, sampled: Sampled, cache: KvCacheManager, outputs: list[Output]) -> None:
        """Commit a row's sample."""

    def cut_short(self, num_blocks: int, outputs: list[Output]) -> None:
        """Fail the request, because it needs more than the whole cache, which has shrunk to `num_blocks`."""
        outputs.append(Output(self.request_id, outgrown_blocks=num_blocks))

    def take_scores(self, sequence: Sequence, scores: Iterable[PromptLogprob], outputs: list[Output]) -> None:
        output = Output(self.request_id, num_cached_tokens=self._num_cached_tokens, prompt_scores=tuple(scores))
        sequence.unscored = sequence.unscored[len(output.prompt_scores) :]
        outputs.append(output)

    def members(self) -> list[Sequence]:
        return [*self.sequences, *(sequence for _, sequence in self.forks)]

    def has_room(self) -> bool:
        for sequence in self.sequences:  # noqa: SIM110 (no generator: it runs for each request in each step)
            if sequence.num_tokens > sequence.num_writable_tokens:
                return False
        return True

    def footprint(self, cache: KvCacheManager) -> int:
        """The blocks that it needs, all told, to sample once more."""
        return cache.footprint(self.sequences) + self.blocks_for_forks(cache)

    def blocks_for_forks(self, cache: KvCacheManager) -> int:
        return sum(cache.blocks_for(position, sequence.num_tokens) for position, sequence in self.forks)

    def start(self, cache: KvCacheManager, prefix: list[int]) -> None:
        """Begin to compute, after the blocks that the prefix cache has of the first sequence."""
        cache.start(self.sequences[0], prefix)
        if not self.has_run:
            num_slots = min(self.sequences[0].num_computed_tokens, len(self._prompt.token_ids))
            self._num_cached_tokens = max(num_slots - self._prompt.offset, 0)
        self.has_run = True
        self.branch(cache)

    def release(self, cache: KvCacheManager) -> None:
        for sequence in self.sequences:
            cache.release(sequence, is_swapped=self.status is GroupStatus.SWAPPED)

    def restart(self, cache: KvCacheManager) -> None:
        """Give up all blocks, and keep the tokens."""
        self.release(cache)
        self._line_up(self.members())

    def branch(self, cache: KvCacheManager) -> None:
        """Start the sequences whose shared tokens have been computed."""
        while self.forks and self.sequences[-1].num_computed_tokens >= self.forks[0][0]:
            parent, (position, child) = self.sequences[-1], self.forks.popleft()
            cache.fork(parent, child, position)
            parent.pause_at = 0
            self.sequences.append(child)

    def _new_sequence(self, choice: int, output: Iterable[int] = ()) -> Sequence:
        return Sequence(self.request, self._prompt, self._root_key, choice, output)

    def _begin(self, sequences: Iterable[Sequence]) -> None:
        """The first in line scores the prompt. It stays first till then, since nobody has output before."""
        self._line_up(sequences)
        if self.request.params.prompt_logprobs is not None:
            self.sequences[0].unscored = range(self.request.num_scores, len(self.request.prompt_token_ids) - 1)

    def _line_up(self, sequences: Iterable[Sequence]) -> None:
        line = sorted(sequences, key=lambda each: each.output)
        self.sequences, self.forks, line[-1].pause_at = line[:1], deque(), 0
        for parent, child in itertools.pairwise(line):
            same = sum(itertools.takewhile(bool, map(operator.eq, parent.output, child.output)))
            # Each computes its own last token, for the logits.
            parent.pause_at = min(len(self._prompt.token_ids) + same, parent.num_tokens - 1, child.num_tokens - 1)
            self.forks.append((parent.pause_at, child))

    def _output(
        self, choice: int, sample: Sample | None, ending: Finish | None, state: SequenceState | None = None
    ) -> Output:
        reason, stop_bytes = ending or (None, None)
        return Output(self.request_id, sample, reason, stop_bytes, choice, self._num_cached_tokens, state)


def sampling_metadata_of(request: Request, eos_token_ids: frozenset[int]) -> SamplingMetadata:
    """Without the text fields, which can be large and which no rank reads."""
    params, reads_history = request.params, request.params.reads_history
    greedy = {"temperature": 0} if params.use_beam_search else {}
    prompt = request.prompt_token_ids if reads_history or params.prompt_logprobs is not None else ()
    params = replace(params, **dict.fromkeys(TEXT_FIELDS), **greedy)
    return SamplingMetadata(params, request.rules, eos_token_ids, reads_history, prompt)


class ParallelSampling(SequenceGroup):
    """Sequences that sample, and end, each by itself."""

    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        super().__init__(request, vocabulary)
        outputs = request.unfinished or dict.fromkeys(range(request.params.width), ())
        sequences = list(itertools.starmap(self._new_sequence, outputs.items()))
        for sequence in sequences:
            self._stop_checker.resume(sequence)
        self.num_seqs = len(sequences)
        self._begin(sequences)

    def append(self, sequence: Sequence, sampled: Sampled, cache: KvCacheManager, outputs: list[Output]) -> None:
        sample, sequence.state = sampled.sample, sampled.state
        ending = self._stop_checker.after(sequence, sample.token_id)
        outputs.append(
            self._output(sequence.choice, sample if self._stop_checker.max_tokens else None, ending, sampled.state)
        )
        self._stop_checker.extend(sequence, sample.token_id)
        if ending:
            cache.release(sequence)
            self.sequences.remove(sequence)
            self.num_seqs -= 1
