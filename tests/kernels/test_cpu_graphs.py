"""CPU graphs: a replayed step gives the same bits as an eager one."""

import numpy as np
import pytest

from client import Engine
from tests.support.formats import EVERYTHING, Built
from tests.support.kernel_cases import cpu_kernels, numbers, pool, weight
from tests.support.marks import slow
from tests.support.parity import outputs_of, sampled, tiny_prompt
from workers.backends.cpu import graphs
from workers.backends.cpu.graphs import CpuGraphs
from workers.backends.cpu.workspace import Workspace


class Model:
    def __init__(self):
        self.kernels, self.num_calls = cpu_kernels("bfloat16"), 0
        self.matrix, self.norm = self.kernels.load_matrix(weight("bfloat16", 70, 70)), numbers(70)

    def __call__(self, x, nested):
        self.num_calls += 1
        residual = None
        for _ in range(3):
            x, residual = self.kernels.add_norm(x, residual, self.norm, 1e-5)
            x = self.kernels.linear(x, self.matrix, nested[1][0])
        return x


def inputs(rows, seed):
    return numbers(rows, 70, seed=seed), (None, (numbers(1, 70, seed=seed),))


def check(graphed, sizes):
    plain = Model()
    for seed, rows in enumerate(sizes):
        assert np.array_equal(graphed(*inputs(rows, seed)), plain(*inputs(rows, seed)))


def test_python_runs_once_for_each_shape():
    model = Model()
    check(CpuGraphs(pool(2), model), [1, 1, 3, 200, 1, 3, 200, 2, 1])
    assert model.num_calls == 4


def test_the_least_recently_used_graph_is_evicted(monkeypatch):
    monkeypatch.setattr(graphs, "_MAX_KEPT_BYTES", 4 * 35_000)  # for four graphs of about a hundred rows
    graphed = CpuGraphs(pool(2), model := Model())
    check(graphed, [100, 101, 102, 103, 100, 104, 100, 102])
    assert model.num_calls == 5
    check(graphed, [101, 500, 500, 100])
    assert model.num_calls == 8


def test_a_function_too_long_for_a_graph_is_run_each_time(monkeypatch):
    monkeypatch.setattr(graphs, "_MAX_WORDS", 100)
    model = Model()
    check(CpuGraphs(pool(2), model), [1, 1, 1])
    assert model.num_calls == 3


def test_a_call_that_raises_leaves_no_graph():
    graphed = CpuGraphs(pool(2), model := Model())
    matrix, model.matrix = model.matrix, None
    with pytest.raises(AttributeError):
        graphed(*inputs(1, 0))
    model.matrix = matrix
    check(graphed, [1, 1])
    assert model.num_calls == 2


def test_the_workspace_reuses_memory_only_when_its_last_view_is_gone():
    workspace = Workspace()

    def empty():
        return workspace.empty((10, 10), np.dtype(np.float32))

    view = empty()[0].view(np.int32)
    address, other = view.ctypes.data, empty()
    assert other.ctypes.data != address
    del view
    assert empty().ctypes.data == address


def test_graphs_share_their_workspace():
    graphed = CpuGraphs(pool(2), model := Model())
    check(graphed, [100, 101])
    before = sum(map(len, model.kernels._workspace._free.values()))
    check(graphed, [*range(102, 110)] * 2)
    assert sum(map(len, model.kernels._workspace._free.values())) == before


def test_a_workspace_that_cannot_allocate_raises_memory_error():
    with pytest.raises(MemoryError):
        Workspace().empty((2**60,), np.dtype(np.uint8))


@pytest.mark.parametrize(("tp", "quantization"), [(3, "int8"), *slow((1, "auto"))])
def test_graphs_change_no_bit(tiny, tp, quantization):
    """Streams end one by one, and the longest outgrows the width of its table."""
    prompts, outputs = [tiny_prompt(length) for length in (1, 16, 37, 37)], []
    options = {"tp": tp, "quantization": quantization, "block_size": 1, "max_num_batched_tokens": 8}
    for enforce_eager in (False, True):
        with Engine(tiny, enforce_eager=enforce_eager, **options) as engine:
            outputs.append(outputs_of(engine.generate(prompts, [sampled(seed, 5 + 12 * seed) for seed in range(4)])))
    assert outputs[0] == outputs[1]


@pytest.mark.slow
def test_graphs_change_no_bit_with_all_formats_at_once(tmp_path):
    """One after the other, requests with different adapters replay the same graphs."""
    built, outputs = Built.of(EVERYTHING, tmp_path), []
    prompts, params = built.requests([9] * 8, max_tokens=8)
    for enforce_eager in (False, True):
        with Engine(built.served, tp=2, enforce_eager=enforce_eager, **built.options) as engine:
            alone = [engine.generate(*each)[0] for each in zip(prompts, params, strict=True)]
            outputs.append(outputs_of(alone + engine.generate(prompts, params)))
    assert outputs[0] == outputs[1]
