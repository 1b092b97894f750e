import pytest
import torch

from client import Engine


@pytest.fixture(scope="session", autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, and --gpu")


@pytest.fixture(scope="session")
def start():
    """Start a small engine. Its ranks share a GPU unless there is one for each."""

    def start(model, tp=1, **options):
        sharing = 1 if torch.cuda.device_count() >= tp else tp
        defaults = {"num_kv_blocks": 400, "max_num_seqs": 8, "max_num_batched_tokens": 48, "threads_per_rank": 2}
        return Engine(model, tp=tp, device="cuda", ranks_per_gpu=sharing, **defaults | options)

    return start
