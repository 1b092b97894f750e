"""Idefics3 and SmolVLM: a Llama that reads the tiles of an image as runs of tokens."""

from typing import Literal

from msgspec import field
from msgspec.structs import replace

from engine_wire.model.spec import ModelSpec

from .decoder import Layers
from .llama import Llama
from .rope import Size
from .vision import EncoderConfig, TokenId, VisionModelConfig


class _Text(Llama, kw_only=True):
    model_type: Literal["llama"] = "llama"
    vocab_size: Size = 32_000
    hidden_size: Size = 4096
    intermediate_size: Size = 11_008
    num_hidden_layers: Layers = 32
    num_attention_heads: Size = 32


class Idefics3(VisionModelConfig, kw_only=True):
    text_config: _Text
    vision_config: EncoderConfig = field(default_factory=EncoderConfig)
    image_token_id: TokenId = 128_257
    scale_factor: Size = 2
    tie_word_embeddings: bool | None = False

    def spec(self) -> ModelSpec:
        factor = self.scale_factor
        vision = replace(self.vision_config.spec("idefics3", self.image_token_id), merged_side=factor)
        spec = self._decoder_spec(self.text_config, "model.text_model", vision)
        if vision.side % factor:
            raise ValueError(f"scale_factor {factor} does not divide the {vision.side} patches of a side")
        return replace(spec, tied_embeddings=spec.tied_embeddings or bool(self.tie_word_embeddings))
