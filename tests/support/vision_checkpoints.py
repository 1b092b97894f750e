"""Tiny random vision models with their processors, written by transformers, and pictures to show them."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.checkpoints import ODD, randomized, sentencepiece_style_tokenizer

FAMILIES = ["idefics3", "mllama"]
PLACEHOLDERS = {"idefics3": "<image>", "mllama": "<|image|>"}
_ENCODER = {"hidden_size": 30, "intermediate_size": 41, "patch_size": 4, "initializer_range": 0.2}
_PIXELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}
_TEMPLATE = (
    "<s>{% for message in messages %}{% for part in message.content %}"
    "{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
)


def write_vision_checkpoint(folder, family, dtype=torch.float32, encoder=None, **text):
    torch.manual_seed(0)
    tokenizer = sentencepiece_style_tokenizer()
    tokenizer.backend_tokenizer.post_processor = None  # prompts have their own <s>
    model, processor = {"idefics3": _idefics3, "mllama": _mllama}[family](tokenizer, encoder or {}, text)
    randomized(model).to(dtype).save_pretrained(folder)
    processor.chat_template = _TEMPLATE.replace("PLACEHOLDER", PLACEHOLDERS[family])
    processor.save_pretrained(folder)
    return folder


def _idefics3(tokenizer, encoder, text):
    """Build a model whose tiles take four tokens, with up to three tiles along an edge."""
    places = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    frames = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
    tokenizer.add_tokens([*frames, *places], special_tokens=True)
    encoder = _ENCODER | {"num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 16} | encoder
    config = transformers.Idefics3Config(
        text_config=ODD | {"model_type": "llama", "vocab_size": len(tokenizer), "pad_token_id": 0} | text,
        vision_config=encoder,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        scale_factor=2,
        pad_token_id=0,
    )
    edge = encoder["image_size"]
    sizes = {"size": {"longest_edge": 3 * edge}, "max_image_size": {"longest_edge": edge}}
    tiler = transformers.Idefics3ImageProcessorPil(**sizes, **_PIXELS)
    processor = transformers.Idefics3Processor(tiler, tokenizer, (edge // encoder["patch_size"] // 2) ** 2)
    return transformers.Idefics3ForConditionalGeneration(config), processor


def _mllama(tokenizer, encoder, text):
    """Build a model whose tiles are ten vectors. As in the real one, the image token is the first id with no logit."""
    tokenizer.add_tokens([*(f"<|reserved_{n}|>" for n in range(7)), "<|image|>"], special_tokens=True)
    layers = {"num_hidden_layers": 3, "num_global_layers": 2, "intermediate_layers_indices": [0, 2]}
    encoder = _ENCODER | layers | {"attention_heads": 3, "image_size": 12} | encoder
    decoder = {name: value for name, value in ODD.items() if name != "head_dim"}
    decoder |= {"hidden_size": 60, "num_hidden_layers": 6, "cross_attention_layers": [1, 4]}
    config = transformers.MllamaConfig(
        text_config=decoder | {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0} | text,
        vision_config=encoder | {"vision_output_dim": 3 * encoder["hidden_size"]},
        image_token_index=ODD["vocab_size"],
    )
    assert tokenizer.convert_tokens_to_ids("<|image|>") == config.text_config.vocab_size
    tiler = transformers.MllamaImageProcessorPil(
        size=dict.fromkeys(["height", "width"], encoder["image_size"]), **_PIXELS
    )
    return transformers.MllamaForConditionalGeneration(config), transformers.MllamaProcessor(tiler, tokenizer)


def picture(width, height, seed=0):
    """Return a random image that is smooth enough to survive downscaling."""
    colours = np.random.default_rng([seed, width, height]).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def asking(text, *urls, **fields):
    """Return OpenAI chat messages that ask about these images."""
    parts = [{"type": "image_url", "image_url": {"url": url} | fields} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
