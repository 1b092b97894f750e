"""A typed description of a model. The client reads the checkpoint's config; others get this."""

from typing import Literal

from msgspec import Struct

DType = Literal["bfloat16", "float16", "float32"]
ITEM_BYTES: dict[DType, int] = {"bfloat16": 2, "float16": 2, "float32": 4}


class Rope(Struct, frozen=True):
    kind: Literal["default", "linear", "llama3"]
    theta: float
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_context_len: int = 8192


class ModelSpec(Struct, frozen=True, kw_only=True):
    weight_files: tuple[str, ...]
    dtype: DType
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    context_len: int
    norm_eps: float
    rope: Rope
    tied_embeddings: bool
    eos_token_ids: tuple[int, ...]
    tokenizer_file: str = ""
