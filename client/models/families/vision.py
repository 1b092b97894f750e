"""The config.json fields that vision families share, with the defaults of transformers."""

from abc import abstractmethod
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from engine_wire.model.images import VisionSpec
from engine_wire.model.spec import ModelSpec

from .decoder import DecoderConfig, Layers
from .rope import Positive, Size

TokenId = Annotated[int, Meta(ge=0)]
Gelu = Literal["gelu", "gelu_new", "gelu_pytorch_tanh"]


class EncoderConfig(Struct, kw_only=True):
    """An image encoder's fields. The defaults are those of Idefics3."""

    num_channels: Literal[3] = 3
    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: Layers = 12
    num_attention_heads: Size = 16
    image_size: Size = 224
    patch_size: Size = 32
    hidden_act: Gelu = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6

    def spec(self, family: Literal["idefics3", "mllama"], token_id: int) -> VisionSpec:
        return VisionSpec(
            family=family,
            token_id=token_id,
            tile_size=self.image_size,
            patch_size=self.patch_size,
            hidden_size=self.hidden_size,
            mlp_size=self.intermediate_size,
            num_layers=self.num_hidden_layers,
            num_heads=self.num_attention_heads,
            norm_eps=self.layer_norm_eps,
            has_tanh_gelu=self.hidden_act != "gelu",
        )


class VisionModelConfig(Struct, kw_only=True):
    dtype: str | None = None
    torch_dtype: str | None = None

    @abstractmethod
    def spec(self) -> ModelSpec:
        """Raise ValueError for an unsupported setting."""

    def _decoder_spec(self, text: DecoderConfig, prefix: str, vision: VisionSpec) -> ModelSpec:
        """`prefix` starts the names of the decoder's tensors."""
        spec = replace(text, dtype=self.dtype or self.torch_dtype or text.dtype).spec()
        return replace(spec, prefix=prefix, embedding_name=f"{prefix}.embed_tokens", vision=vision)
