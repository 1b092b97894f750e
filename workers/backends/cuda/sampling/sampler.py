"""The host side of the GPU sampler.

The arguments of plain chains are uploaded before the step. Other chains are encoded while the GPU runs the model, and
queued behind it. If a chain has no device form, or does not fit in the buffer, its logits are sampled on the host.
"""

import functools
import math

import torch

from engine_wire.messages.rank_messages import Row
from engine_wire.messages.row_results import Sample, Sampled
from engine_wire.options.sampling_params import SamplingParams
from workers.backends.cuda.sampling import chains, plain
from workers.backends.cuda.sampling.programs import Programs
from workers.backends.cuda.staging import CpuGpuBuffer
from workers.runner.owned_rows import OwnedRows
from workers.sampling.chain import SamplingContext
from workers.sampling.sampler import SequenceSampler, not_finite

_NO_LOGPROBS = -1
_CHECK_ONLY = (0, 0, 0, 0, _NO_LOGPROBS)
_PROGRAM_WORDS = 2**21  # for all rows of a step: a thousand sets of tokens, from a vocabulary of 128,000


class DeviceSampler:
    """Samples the rows that a rank owns. A step calls the methods from `write_arguments` to `collect`, in order."""

    def __init__(self, max_rows: int, vocab_size: int, tp: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        max_owned = -(-max_rows // tp)
        self._arguments = CpuGpuBuffer((max_rows, plain.ARGUMENT_WORDS), torch.float64, device)
        self._results = CpuGpuBuffer((max_rows, plain.RESULT_WORDS), torch.float64, device)
        self._saved_logits = CpuGpuBuffer((max_owned, vocab_size), torch.float32, device)
        self._scratch = torch.empty_like(self._saved_logits.device)
        self._words = CpuGpuBuffer((max_owned * chains.HEADER_WORDS + _PROGRAM_WORDS,), torch.float64, device)
        self._programs = Programs(self._words.host, max_owned, vocab_size)
        self._num_rows = 0
        # By row index. A row that is deferred, or has failed, is sampled neither on the device nor on the host.
        self._saved_at: dict[int, int] = {}
        self._on_device: list[int] = []
        self._on_host: list[int] = []
        self._contexts: dict[int, SamplingContext] = {}  # of the chains that are not plain

    def warm_up(self) -> None:
        """Compile the chain kernel, which is in no graph."""
        self._programs.clear()
        self._programs.add(0, 0, (), chains.GREEDY, _NO_LOGPROBS)
        self._run_programs()

    def write_arguments(self, owned: OwnedRows, num_rows: int) -> None:
        """Fill in the plain kernel's arguments. `num_rows` leaves out the rows of images, which end a plan."""
        self._num_rows, self._saved_at, self._on_device, self._on_host, self._contexts = num_rows, {}, [], [], {}
        indices = [index for index in owned.results if index < num_rows]
        self._arguments.host[:, 0] = plain.SKIP
        self._arguments.host[indices] = _CHECK_ONLY
        owned.for_each((index for index in indices if owned.rows[index].do_sample), self._write_row)

    def upload_arguments(self, num_padding: int = 0) -> None:
        self._arguments.upload(self._num_rows + num_padding)

    def launch_plain(self, logits: torch.Tensor) -> None:
        """`logits` has every row of the step, whether it samples or not. A graph may capture this."""
        plain.sample_rows(logits, self._arguments.device, self._results.device, self._saved_logits.device)

    def launch_chains(self, owned: OwnedRows) -> None:
        """Queue the chains that are not plain, and the copies back to the host."""
        self._programs.clear()
        owned.for_each(owned.with_masks(self._saved_at), functools.partial(self._encode_chain, owned))
        if self._programs.count:
            self._run_programs()
        for index in self._on_host:
            self._saved_logits.download(self._saved_at[index] + 1, start=self._saved_at[index])
        self._results.download(self._num_rows)

    def collect(self, owned: OwnedRows) -> None:
        """Read the results, after the wait. A NaN anywhere in a prefill chunk shows in its last token's logits."""
        tokens = self._results.host[: self._num_rows, 0].tolist()
        failed = {index for index in owned.results if index < len(tokens) and tokens[index] == plain.NOT_FINITE}
        for index, context in self._contexts.items():
            chain, at = owned.samplers[index].request.chain, self._saved_at[index]
            if index in self._on_device and chain.closer_instead_of(int(tokens[index]), context) is not None:
                self._saved_logits.host[at] = self._saved_logits.device[at].cpu().numpy()  # for the closer's logprob
                self._on_device.remove(index)
                self._on_host.append(index)
        owned.for_each((index for index in self._on_host if index not in failed), self._sample_on_host)
        owned.for_each((index for index in self._on_device if index not in failed), self._read_result)
        owned.for_each(failed, lambda _, row, __: not_finite("output" if row.do_sample else "hidden state", row))

    def _write_row(self, index: int, row: Row, sampler: SequenceSampler) -> None:
        chain, params = sampler.request.chain, sampler.request.metadata.params
        if not chain.is_plain:
            self._saved_at[index] = len(self._saved_at)
            self._arguments.host[index] = plain.SAVE_LOGITS, self._saved_at[index], 0, 0, _NO_LOGPROBS
            return
        settings: tuple[float, ...] = 0, 0, 0, 0
        if not params.is_greedy:
            top_k = params.top_k if params.top_k and params.top_k > 0 else self._vocab_size
            top_p = 1 if params.top_p is None else params.top_p
            settings = 1 / (params.temperature or 1), top_k, top_p, chain.uniform_at(row.choice, row.end)
        self._arguments.host[index] = *settings, self._num_top_logprobs(params)
        self._on_device.append(index)

    def _encode_chain(self, owned: OwnedRows, index: int, row: Row, sampler: SequenceSampler) -> None:
        """A row keeps its context, so that its grammar mask is unpacked once."""
        chain, params = sampler.request.chain, sampler.request.metadata.params
        context = self._contexts[index] = sampler.context(row, owned.count_work)
        point = chains.GREEDY if params.is_greedy else chain.uniform_at(row.choice, row.end)
        program = index, self._saved_at[index], chain.operations(context), point, self._num_top_logprobs(params)
        if not chain.needs_host and self._programs.add(*program):
            self._on_device.append(index)
        else:
            self._on_host.append(index)

    def _run_programs(self) -> None:
        self._words.upload(self._programs.num_words)
        buffers = self._words.device, self._saved_logits.device, self._scratch, self._results.device
        chains.run_programs(self._programs.count, *buffers)

    def _sample_on_host(self, index: int, row: Row, sampler: SequenceSampler) -> Sampled:
        return sampler.request.chain.sample(self._saved_logits.host[self._saved_at[index]], self._contexts[index])

    def _read_result(self, index: int, row: Row, sampler: SequenceSampler) -> Sampled:
        request, result = sampler.request, self._results.host[index]
        token_id, state = int(result[0]), request.chain.state_after(row.state, float(result[-1]) / math.log(2))
        if (count := self._num_top_logprobs(request.metadata.params)) == _NO_LOGPROBS:
            return Sampled(Sample(token_id), state)
        pairs = result[2 : 2 + 2 * count].reshape(-1, 2).tolist()
        return Sampled(Sample(token_id, float(result[1]), tuple((int(each), value) for each, value in pairs)), state)

    def _num_top_logprobs(self, params: SamplingParams) -> int:
        return _NO_LOGPROBS if params.num_top_logprobs is None else min(params.num_top_logprobs, self._vocab_size)
