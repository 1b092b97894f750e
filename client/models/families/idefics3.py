"""Idefics3 and SmolVLM: a Llama that reads the tiles of an image as runs of tokens."""

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from engine_wire.model.images import VisionSpec
from engine_wire.model.spec import ModelSpec

from .llama import Llama
from .rope import Positive, Size
from .vision import Gelu, Layers, TokenId, VisionModelConfig

_PREFIX = "model.text_model"


class _Text(Llama, kw_only=True):
    model_type: Literal["llama"] = "llama"
    vocab_size: Size = 32_000
    hidden_size: Size = 4096
    intermediate_size: Size = 11_008
    num_hidden_layers: Layers = 32
    num_attention_heads: Size = 32


class _Encoder(Struct, kw_only=True):
    num_channels: Literal[3] = 3
    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: Layers = 12
    num_attention_heads: Size = 16
    image_size: Size = 224
    patch_size: Size = 32
    hidden_act: Gelu = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6


class Idefics3(VisionModelConfig, kw_only=True):
    text_config: _Text
    vision_config: _Encoder = field(default_factory=_Encoder)
    image_token_id: TokenId = 128_257
    scale_factor: Size = 2
    tie_word_embeddings: bool | None = False

    def spec(self) -> ModelSpec:
        encoder, decoder = self.vision_config, self._decoder_spec(self.text_config)
        vision = VisionSpec(
            family="idefics3",
            token_id=self.image_token_id,
            tile_size=encoder.image_size,
            patch_size=encoder.patch_size,
            hidden_size=encoder.hidden_size,
            mlp_size=encoder.intermediate_size,
            num_layers=encoder.num_hidden_layers,
            num_heads=encoder.num_attention_heads,
            norm_eps=encoder.layer_norm_eps,
            has_tanh_gelu=encoder.hidden_act != "gelu",
            merged_side=self.scale_factor,
        )
        if vision.side % self.scale_factor:
            raise ValueError(f"scale_factor {self.scale_factor} does not divide the {vision.side} patches of a side")
        return replace(
            decoder,
            prefix=_PREFIX,
            embedding_name=f"{_PREFIX}.embed_tokens",
            tied_embeddings=decoder.tied_embeddings or bool(self.tie_word_embeddings),
            vision=vision,
        )
