"""On a GPU, both vision families match transformers, with graphs and without."""

import pytest
import torch

from tests.support.parity import sampled
from tests.support.vision_checkpoints import FAMILIES, write_vision_checkpoint
from tests.support.vision_oracle import IMAGE_PROMPTS, largest_error, prompts_for

pytestmark = pytest.mark.parametrize("family", FAMILIES)
PARAMS = [sampled(seed, 6 + 3 * seed) for seed in range(len(IMAGE_PROMPTS))]


@pytest.mark.parametrize(
    ("tp", "options"), [(1, {"max_num_batched_tokens": 7}), (2, {"enforce_eager": True})], ids=["graphs", "two ranks"]
)
def test_a_tiny_model_matches_transformers(start, tmp_path, family, tp, options, record_property):
    model, prompts = write_vision_checkpoint(tmp_path, family), prompts_for(family)
    with start(model, tp, **options) as engine:
        error = largest_error(model, prompts, engine.generate(prompts, PARAMS))
    record_property("largest logprob error", f"{error:.1e}")
    assert error < 1e-4


def test_tiles_and_heads_of_a_real_size_match_in_bfloat16(start, tmp_path, family, record_property):
    tiles = {"image_size": 560, "patch_size": 14} if family == "mllama" else {"image_size": 512, "patch_size": 16}
    encoder = tiles | {"hidden_size": 240, "intermediate_size": 512, "initializer_range": 0.05}
    sizes = {"hidden_size": 768, "head_dim": 128, "initializer_range": 0.03}
    model = write_vision_checkpoint(tmp_path, family, torch.bfloat16, encoder, **sizes)
    prompts = prompts_for(family, [("a * b", [(1000, 500)]), ("abc", [])])
    with start(model, max_num_batched_tokens=512) as engine:
        error = largest_error(model, prompts, engine.generate(prompts, sampled(1, 8)))
    record_property("largest logprob error", f"{error:.1e}")
    assert error < 0.15
