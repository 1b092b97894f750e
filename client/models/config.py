"""Parses a config.json of transformers 4 or 5 into a ModelSpec.

transformers' own config classes import torch, which would add seconds to every start. A setting that
would change the model's output is either implemented or rejected by name.
"""

from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from engine_wire.errors import StartupError
from engine_wire.model.images import VisionSpec
from engine_wire.model.spec import ModelSpec
from engine_wire.options.config import EngineConfig

from ..inputs.images.settings import read_settings
from .families import FAMILIES, Family
from .files import ModelFiles
from .quantization import with_quantization


class _EndTokens(Struct):
    eos_token_id: int | list[int] | None = None


def describe_model(files: ModelFiles, config: EngineConfig) -> ModelSpec:
    settings = files.read_settings("config.json")
    try:
        spec = with_quantization(msgspec.convert(settings, _family_of(settings)).spec(), settings, config)
        text_config = settings.get("text_config", {}) if spec.vision else {}
        merged = text_config | settings | files.read_settings("generation_config.json")
        eos = msgspec.convert(merged, _EndTokens).eos_token_id
    except (msgspec.ValidationError, ValueError, OverflowError) as error:
        raise StartupError(f"Cannot serve {config.model}, as its config stands: {error}.") from None
    spec = replace(
        spec,
        weight_files=files.weight_files(),
        dtype=spec.dtype if config.dtype == "auto" else config.dtype,
        context_len=min(spec.context_len, 2**31 - 1),
        eos_token_ids=(eos,) if isinstance(eos, int) else tuple(eos or ()),
    )
    _check_sizes(config, spec)
    if spec.vision is None:
        return spec
    _check_vision(config, spec, spec.vision)
    return replace(spec, vision=read_settings(files, config, spec.vision).with_pixel_scales(spec.vision))


def _family_of(settings: dict[str, Any]) -> Family:
    architectures, model_type = settings.get("architectures"), settings.get("model_type")
    for name, family in FAMILIES.items():
        if architectures == [name] or (not architectures and model_type == family.__name__.lower()):
            return family
    raise ValueError(f"the architecture {architectures or model_type} is not among {', '.join(FAMILIES)}")


def _check_sizes(config: EngineConfig, spec: ModelSpec) -> None:
    if spec.num_heads % spec.num_kv_heads or spec.head_size % 2 or not spec.head_size:
        raise StartupError(
            f"The config of {config.model} is not valid: {spec.num_heads} query heads of size {spec.head_size} over "
            f"{spec.num_kv_heads} KV heads. The KV heads must divide the query heads, and the size must be even."
        )
    shared = [(spec.num_heads, "query heads"), (spec.mlp_size, "MLP columns"), (spec.vocab_size, "tokens")]
    if vision := spec.vision:
        shared.append((vision.num_heads, "heads in its image encoder"))
        shared.append((vision.mlp_size, "MLP columns in its image encoder"))
    for count, what in shared:
        if config.tp > count:
            raise StartupError(
                f"--tp {config.tp} is too large: {config.model} has {count} {what}. Use --tp {count} or less."
            )
    if (config.max_model_len or 0) > spec.context_len:
        raise StartupError(
            f"--max-model-len {config.max_model_len} is too large: {config.model} has a context of {spec.context_len}."
        )


def _check_vision(config: EngineConfig, spec: ModelSpec, vision: VisionSpec) -> None:
    if config.enable_lora:
        raise StartupError(f"--enable-lora is not supported with vision models, and {config.model} is one.")
    for is_wrong, problem in [
        (vision.hidden_size % (2 * vision.num_heads), "the image encoder's heads must have a whole and even size"),
        (vision.patch_size > vision.tile_size, "patch_size is larger than image_size"),
        (vision.token_id >= spec.vocab_size + spec.num_extra_embeddings, "the image token has no embedding"),
    ]:
        if is_wrong:
            raise StartupError(f"The config of {config.model} is not valid: {problem}.")
