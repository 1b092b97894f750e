"""The config.json fields that all families share. A family's defaults are those of its class in transformers."""

from typing import Annotated, Literal

from msgspec import Meta

from engine_wire.model.spec import ModelSpec

from .rope import Positive, RopeConfig, Size

Layers = Annotated[int, Meta(ge=1, le=1024)]


class DecoderConfig(RopeConfig, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Layers
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool | None = False
    dtype: str | None = None
    torch_dtype: str | None = None

    def biased(self) -> tuple[str, ...]:
        return ()

    def windows(self) -> tuple[int, ...]:
        return ()

    def has_qk_norm(self) -> bool:
        return False

    def spec(self) -> ModelSpec:
        """Raise ValueError for an unsupported setting."""
        rope, context_len = self.rope_and_context_len()
        dtype = self.dtype or self.torch_dtype
        return ModelSpec(
            dtype="bfloat16" if dtype == "bfloat16" else "float16" if dtype == "float16" else "float32",
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            mlp_size=self.intermediate_size,
            num_layers=self.num_hidden_layers,
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_size=self.head_dim or self.hidden_size // self.num_attention_heads,
            context_len=context_len,
            norm_eps=self.rms_norm_eps,
            rope=rope,
            tied_embeddings=bool(self.tie_word_embeddings),
            biased=self.biased(),
            has_qk_norm=self.has_qk_norm(),
            windows=self.windows(),
        )
