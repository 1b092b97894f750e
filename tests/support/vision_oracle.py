"""Prompts with images, and what transformers makes of them."""

import functools

import torch
import transformers

from tests.support.parity import error_against
from tests.support.vision_checkpoints import PLACEHOLDERS, picture

# A star is an image, of the next of these sizes.
IMAGE_PROMPTS = [
    ("*abc", [(12, 12)]),
    ("a b c ab a * b a c", [(40, 9)]),
    ("abc cab", []),
    ("c ** a *bb ab c a b ca", [(20, 23), (7, 30), (1, 1)]),
    ("ab*", [(100, 50)]),
]


def prompts_for(family, cases=IMAGE_PROMPTS):
    return [
        {
            "prompt": "<s>" + text.replace("*", PLACEHOLDERS[family]),
            "multi_modal_data": {"image": [picture(*size, seed) for size in sizes]},
        }
        for seed, (text, sizes) in enumerate(cases)
    ]


@functools.cache
def oracle(model):
    settings = {"dtype": torch.float32, "attn_implementation": "eager"}
    config = transformers.AutoConfig.from_pretrained(model)
    name = type(config).__name__.removesuffix("Config")
    tiler = getattr(transformers, f"{name}ImageProcessorPil").from_pretrained(model)
    extra = {}
    if name == "Idefics3":
        side = config.vision_config.image_size // config.vision_config.patch_size
        extra["image_seq_len"] = (side // config.scale_factor) ** 2
    processor = getattr(transformers, f"{name}Processor")(
        tiler, transformers.AutoTokenizer.from_pretrained(model), **extra
    )
    return transformers.AutoModelForImageTextToText.from_pretrained(model, **settings), processor


@torch.no_grad()
def logprobs_of(model, prompt, result, **processing):
    """Return transformers' logprobs at each position of the prompt and the output."""
    network, processor = oracle(str(model))
    answer, images = result.outputs[0].token_ids, prompt["multi_modal_data"]["image"]
    inputs = processor(text=[prompt["prompt"]], images=[images] if images else None, return_tensors="pt", **processing)
    assert inputs["input_ids"][0].tolist() == result.prompt_token_ids
    first = network(**inputs, use_cache=True)
    further = {"past_key_values": first.past_key_values}
    if (mask := inputs.get("cross_attention_mask")) is not None:  # the answer sees what the prompt's end does
        further["cross_attention_mask"] = torch.cat([mask, *[mask[:, -1:]] * len(answer)], 1)
    return torch.cat([first.logits[0], network(torch.tensor([answer]), **further).logits[0]]).log_softmax(-1)


def largest_error(model, prompts, results, **processing):
    return max(
        error_against(logprobs_of(model, prompt, result, **processing), result)
        for prompt, result in zip(prompts, results, strict=True)
    )
