"""From config.json, as transformers 4 or 5 wrote it, to a ModelSpec.

transformers' own config classes import torch, which would add seconds to every start. A setting that
would change the model's output is either implemented or refused by name.
"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from client.model_files import ModelFiles
from engine_wire.config import EngineConfig
from engine_wire.errors import StartupError
from engine_wire.model_spec import ModelSpec, Rope

_ARCHITECTURE = "LlamaForCausalLM"
_FIXED_SETTINGS = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "quantization_config": None,
    "compression_config": None,
}

Size = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Positive = Annotated[float, Meta(gt=0)]


class _RopeSettings(Struct):
    rope_type: str | None = None
    type: str = "default"
    rope_theta: Positive | None = None
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Size | None = None


class _Llama(Struct, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10_000.0
    rope_scaling: _RopeSettings | None = None
    rope_parameters: _RopeSettings | None = None
    tie_word_embeddings: bool = False
    dtype: str | None = None
    torch_dtype: str | None = None


class _EndTokens(Struct):
    eos_token_id: int | list[int] | None = None


def describe_model(files: ModelFiles, config: EngineConfig) -> ModelSpec:
    settings = files.read_settings("config.json")
    _refuse_unsupported(config.model, settings)
    try:
        llama = msgspec.convert({key: value for key, value in settings.items() if value not in (None, {})}, _Llama)
        eos = msgspec.convert(settings | files.read_settings("generation_config.json"), _EndTokens).eos_token_id
    except msgspec.ValidationError as error:
        raise StartupError(f"The config of {config.model} is not valid: {error}") from None

    dtype = (llama.dtype or llama.torch_dtype) if config.dtype == "auto" else config.dtype
    spec = ModelSpec(
        weight_files=files.weight_files(),
        dtype="bfloat16" if dtype == "bfloat16" else "float16" if dtype == "float16" else "float32",
        vocab_size=llama.vocab_size,
        hidden_size=llama.hidden_size,
        mlp_size=llama.intermediate_size,
        num_layers=llama.num_hidden_layers,
        num_heads=llama.num_attention_heads,
        num_kv_heads=llama.num_key_value_heads or llama.num_attention_heads,
        head_size=llama.head_dim or llama.hidden_size // llama.num_attention_heads,
        context_len=llama.max_position_embeddings,
        norm_eps=llama.rms_norm_eps,
        rope=_rope(config.model, llama),
        tied_embeddings=llama.tie_word_embeddings,
        eos_token_ids=(eos,) if isinstance(eos, int) else tuple(eos or ()),
        tokenizer_file=str(files.folder / "tokenizer.json"),
    )
    _check_sizes(config, spec)
    return spec


def _refuse_unsupported(model: str, settings: dict[str, Any]) -> None:
    architectures = settings.get("architectures")
    if architectures != [_ARCHITECTURE] and (architectures or settings.get("model_type") != "llama"):
        found = architectures or settings.get("model_type")
        raise StartupError(f"{model} has the unsupported architecture {found}. Lockstep serves {_ARCHITECTURE}.")
    for name, supported in _FIXED_SETTINGS.items():
        if settings.get(name) not in (None, supported):
            raise StartupError(f"{model} sets {name} to {str(settings[name])[:80]}, which is not supported.")


def _rope(model: str, llama: _Llama) -> Rope:
    rope = llama.rope_scaling or llama.rope_parameters or _RopeSettings()
    theta = rope.rope_theta or (llama.rope_parameters and llama.rope_parameters.rope_theta) or llama.rope_theta
    original_len = rope.original_max_position_embeddings or llama.max_position_embeddings
    match rope.rope_type or rope.type:
        case "default":
            return Rope("default", theta)
        case "linear":
            return Rope("linear", theta, rope.factor)
        case "llama3":
            return Rope("llama3", theta, rope.factor, rope.low_freq_factor, rope.high_freq_factor, original_len)
        case other:
            raise StartupError(f"{model} uses the unsupported rope type {other!r}. Supported: default, linear, llama3.")


def _check_sizes(config: EngineConfig, spec: ModelSpec) -> None:
    if spec.num_heads % spec.num_kv_heads or spec.head_size % 2 or not spec.head_size:
        raise StartupError(
            f"The config of {config.model} is not valid: {spec.num_heads} query heads of size {spec.head_size} over "
            f"{spec.num_kv_heads} KV heads. The KV heads must divide the query heads, and the size must be even."
        )
    for count, what in ((spec.num_heads, "query heads"), (spec.mlp_size, "MLP columns"), (spec.vocab_size, "tokens")):
        if config.tp > count:
            raise StartupError(
                f"--tp {config.tp} is too large: {config.model} has {count} {what}. Use --tp {count} or less."
            )
    if (config.max_model_len or 0) > spec.context_len:
        raise StartupError(
            f"--max-model-len {config.max_model_len} is too large: {config.model} has a context of {spec.context_len}."
        )
