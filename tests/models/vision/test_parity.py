"""Both families match transformers, and no batch, chunk, block or cached prefix changes a bit."""

import pytest
import torch
from msgspec.structs import replace

from client import Engine, SamplingParams
from tests.support.marks import slow
from tests.support.parity import outputs_of, sampled
from tests.support.vision_checkpoints import FAMILIES, PLACEHOLDERS, picture, write_vision_checkpoint
from tests.support.vision_oracle import IMAGE_PROMPTS, largest_error, logprobs_of, prompts_for

pytestmark = pytest.mark.parametrize("family", FAMILIES)
PARAMS = [sampled(seed, 5) for seed in range(len(IMAGE_PROMPTS))]


@pytest.mark.parametrize("tp", [2, *slow(1, 3)])
def test_it_matches_transformers_at_each_size_however_its_steps_are_cut(models, family, tp):
    """Steps of three tokens end inside every tile of four."""
    prompts = prompts_for(family)
    with Engine(models[family], tp=tp, enable_prefix_caching=False) as engine:
        batched = engine.generate(prompts, PARAMS)
        alone = [engine.generate(*each)[0] for each in zip(prompts, PARAMS, strict=True)]
    with Engine(models[family], tp=tp, max_num_batched_tokens=3, block_size=3, threads_per_rank=2) as engine:
        chunked, cached = (engine.generate(prompts, PARAMS) for _ in range(2))
        assert (engine.incidents(), engine.status()["kv"]["used_blocks"]) == ([], 0)
    assert outputs_of(batched) == outputs_of(alone) == outputs_of(chunked) == outputs_of(cached)
    assert all(each.num_cached_tokens == (len(each.prompt_token_ids) - 1) // 3 * 3 for each in cached)
    assert largest_error(models[family], prompts, batched) < 1e-4


@pytest.mark.slow
def test_the_reference_kernels_match_transformers(models, family):
    prompts = prompts_for(family)
    with Engine(models[family], tp=2, kernels="reference", max_num_batched_tokens=50, block_size=3) as engine:
        assert largest_error(models[family], prompts, engine.generate(prompts, PARAMS)) < 1e-4


@pytest.mark.slow
def test_the_triton_kernels_match_transformers_in_padded_graphs(tmp_path, family):
    layers = {"num_hidden_layers": 3, "cross_attention_layers": [1]} if family == "mllama" else {"num_hidden_layers": 1}
    model = write_vision_checkpoint(tmp_path, family, num_attention_heads=2, num_key_value_heads=1, **layers)
    prompts = prompts_for(family, [("a*b*", [(12, 20), (5, 5)]), ("ab", []), ("*", [(9, 9)])])
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 200, "max_model_len": 32, "num_kv_blocks": 16}
    unsplit = {"do_image_splitting": False} if family == "idefics3" else {}
    with Engine(model, kernels="triton", mm_processor_kwargs=unsplit, **options) as engine:
        results = engine.generate(prompts, [sampled(n, n) for n in (3, 4, 2)])
    assert largest_error(model, prompts, results, **unsplit) < 1e-4


@pytest.mark.parametrize(
    ("dtype", "options", "tolerance"),
    [(torch.bfloat16, {}, 0.25), (torch.float32, {"kv_cache_dtype": "fp8", "quantization": "int8"}, 0.9)],
    ids=["bfloat16", "int8 and fp8"],
)
@pytest.mark.slow
def test_narrow_formats_stay_close_and_ignore_their_batch(tmp_path, family, dtype, options, tolerance):
    model, prompts = write_vision_checkpoint(tmp_path, family, dtype), prompts_for(family)
    with Engine(model, tp=2, enable_prefix_caching=False, **options) as engine:
        batched = engine.generate(prompts, PARAMS)
        assert outputs_of(engine.generate(prompts[3], PARAMS[3])) == outputs_of(batched[3:4])
    assert largest_error(model, prompts, batched) < tolerance


@pytest.fixture(scope="module")
def engines(models):
    with Engine(models["idefics3"], block_size=2) as inline, Engine(models["mllama"], block_size=2) as attending:
        yield {"idefics3": inline, "mllama": attending}


def test_a_cached_prefix_ends_where_the_images_begin_to_differ(engines, models, family):
    """In Mllama, even the tokens before an image depend on it."""
    text = f"<s>a b c a b{PLACEHOLDERS[family]}a b c{PLACEHOLDERS[family]}c b a"
    prompts = [
        {"prompt": text, "multi_modal_data": {"image": [picture(9, 9, seed) for seed in seeds]}}
        for seeds in [(1, 2), (1, 2), (1, 3), (2, 1)]
    ]
    results = [engines[family].generate(prompt, sampled(1, 3))[0] for prompt in prompts]
    cold, same, second_differs, first_differs = (result.num_cached_tokens for result in results)
    assert (cold, same) == (0, (len(results[0].prompt_token_ids) - 1) // 2 * 2)
    assert first_differs <= second_differs < same
    assert (first_differs > 0) == (second_differs > first_differs) == (family == "idefics3")
    assert largest_error(models[family], prompts, results) < 1e-4


def test_choices_beams_and_scores_of_the_prompt_see_the_images(engines, models, family):
    prompt = prompts_for(family)[3]
    params = [replace(sampled(1, 6), n=3, prompt_logprobs=1), SamplingParams(use_beam_search=True, n=3, max_tokens=6)]
    chosen, searched = engines[family].generate([prompt] * 2, [params[0], replace(params[1], logprobs=20)])
    expected, token_ids = logprobs_of(models[family], prompt, chosen), chosen.prompt_token_ids
    for row, entry, token_id in zip(expected.tolist(), chosen.prompt_logprobs[1:], token_ids[1:], strict=False):
        assert entry.logprob == pytest.approx(row[token_id] if token_id < len(row) else -9999, abs=1e-4)
    for result in (chosen, searched):
        for output in list(result.outputs):
            result.outputs[0] = output
            assert largest_error(models[family], [prompt], [result]) < 1e-4


def test_the_tokens_of_an_earlier_prompt_may_be_sent_again_with_its_images(engines, family):
    prompt = prompts_for(family)[3]
    [first] = engines[family].generate(prompt, sampled(1, 3))
    again = {"prompt_token_ids": first.prompt_token_ids, "multi_modal_data": prompt["multi_modal_data"]}
    assert engines[family].generate(again, sampled(1, 3))[0].outputs == first.outputs


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.slow
def test_on_a_gpu_a_step_waits_once_compiles_nothing_and_keeps_to_its_device(models, plant, family, tp):
    plant("dry_run")
    with Engine(models[family], tp=tp, kernels="triton", max_num_seqs=8, max_num_batched_tokens=50) as engine:
        results = engine.generate(prompts_for(family), SamplingParams(max_tokens=4, ignore_eos=True, n=2))
        assert [incident["summary"] for incident in engine.incidents()] == []
    assert {len(output.token_ids) for result in results for output in result.outputs} == {4}
