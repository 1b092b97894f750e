"""ModelSpec: a model's architecture and quantization. The client builds it from config.json for all processes."""

from typing import Literal, TypeVar

from msgspec import Struct

from engine_wire.model.images import VisionSpec

Axis = TypeVar("Axis", int, range)
DType = Literal["bfloat16", "float16", "float32"]
CacheDType = Literal[DType, "float8_e4m3fn"]
ITEM_BYTES: dict[CacheDType, int] = {"bfloat16": 2, "float16": 2, "float32": 4, "float8_e4m3fn": 1}

# The linear modules of a layer, by their names in a checkpoint.
QKV, ATTENTION_OUT = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "self_attn.o_proj"
GATE_UP, MLP_OUT = ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj"
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


def projections_of(hidden: Axis, queries: Axis, keys: Axis, mlp: Axis) -> dict[str, tuple[Axis, Axis]]:
    """Return (outputs, inputs) of each linear module of a layer: as sizes, or as one rank's ranges."""
    return {
        **dict(zip(QKV, [(queries, hidden), (keys, hidden), (keys, hidden)], strict=True)),
        ATTENTION_OUT: (hidden, queries),
        **dict.fromkeys(GATE_UP, (mlp, hidden)),
        MLP_OUT: (hidden, mlp),
    }


class Rope(Struct, frozen=True):
    kind: Literal["default", "linear", "llama3", "yarn"]
    theta: float
    factor: float = 1.0
    # A frequency with under `few_turns` rotations in the original context is divided by the factor. One with over
    # `many_turns` is kept.
    few_turns: float = 1.0
    many_turns: float = 4.0
    original_context_len: int = 8192
    rounds_ramp: bool = True  # round YaRN's ramp to whole dimensions
    amplitude: float = 1.0


class Int8(Struct, frozen=True, array_like=True):
    """A linear module's W8A8 quantization scheme."""

    weight_scales: Literal["channel", "tensor", "computed"]  # "computed": at load, from float weights
    is_static: bool = False  # the checkpoint has an input scale; otherwise dynamic per token


class ModelSpec(Struct, frozen=True, kw_only=True):
    weight_files: tuple[str, ...] = ()  # with none, ranks run the doctor's checkup
    dtype: DType = "float32"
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
    prefix: str = "model"  # of the decoder's tensors in the checkpoint
    head_name: str = HEAD
    embedding_name: str = EMBEDDING  # a tied one may be stored as the head
    num_extra_embeddings: int = 0  # input-only tokens after the vocabulary, with no logit
    biased: tuple[str, ...] = ()  # the linear modules of a layer that have a bias
    has_qk_norm: bool = False
    windows: tuple[int, ...] = ()  # sliding window by layer, if any has one; counts the token itself
    int8: dict[str, Int8] = {}  # by the module's full name
    has_fp8_cache: bool = False
    cache_scales: Literal["none", "tensor", "head"] = "none"  # the checkpoint's fp8 cache scales
    eos_token_ids: tuple[int, ...] = ()
    tokenizer_fd: int = -1  # see engine_wire/text/shared_tokenizer.py
    vision: VisionSpec | None = None

    @property
    def cache_dtype(self) -> CacheDType:
        return "float8_e4m3fn" if self.has_fp8_cache else self.dtype

    @property
    def cross_layers(self) -> tuple[int, ...]:
        """The indices of the cross-attention layers."""
        return self.vision.cross_layers if self.vision else ()

    @property
    def num_cache_planes(self) -> int:
        """A KV block has one plane per self-attention layer. An image's blocks share them among the cross layers."""
        return max(self.num_layers - len(self.cross_layers), len(self.cross_layers))

    @property
    def planes_per_cross_layer(self) -> int:
        return self.num_cache_planes // len(self.cross_layers)

    def blocks_per_image(self, block_size: int) -> int:
        """Return the KV blocks of a cross-attention image. It fills a layer's planes one after another."""
        if self.vision is None or not self.cross_layers:
            return 0
        return -(-self.vision.vectors_per_image // (self.planes_per_cross_layer * block_size))

    def layer_name(self, index: int) -> str:
        return f"{self.prefix}.layers.{index}"

    def module_name(self, index: int, name: str) -> str:
        """Return the checkpoint's name for a module of layer `index`."""
        own = name.replace("self_attn", "cross_attn") if index in self.cross_layers else name
        return f"{self.layer_name(index)}.{own}"

    def projection_shapes(self) -> dict[str, tuple[int, int]]:
        queries, keys = self.num_heads * self.head_size, self.num_kv_heads * self.head_size
        return projections_of(self.hidden_size, queries, keys, self.mlp_size)

    def linear_modules(self) -> dict[str, tuple[int, int]]:
        """Return the projection shapes of all layers, by full name."""
        shapes = self.projection_shapes()
        return {self.module_name(index, name): shapes[name] for index in range(self.num_layers) for name in shapes}
