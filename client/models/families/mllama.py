"""Llama 3.2 Vision: a Llama with extra layers that cross-attend to images."""

from typing import Annotated, Literal

from msgspec import Meta, field
from msgspec.structs import replace

from engine_wire.model.spec import ModelSpec

from .decoder import DecoderConfig, Layers
from .rope import Positive, Size
from .vision import EncoderConfig, Gelu, TokenId, VisionModelConfig

_EXTRA_EMBEDDINGS = 8


class _Text(DecoderConfig, kw_only=True):
    vocab_size: Size = 128_256
    hidden_size: Size = 4096
    intermediate_size: Size = 14_336
    num_hidden_layers: Layers = 40
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = 8
    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: Size = 131_072
    rope_theta: Positive | None = 500_000.0
    tie_word_embeddings: Literal[False] | None = False
    cross_attention_layers: Annotated[frozenset[int], Meta(min_length=1)] = frozenset(range(3, 40, 5))


class _Encoder(EncoderConfig, kw_only=True):
    hidden_size: Size = 1280
    intermediate_size: Size = 5120
    num_hidden_layers: Layers = 32
    num_global_layers: Layers = 8
    num_attention_heads: Size = field(name="attention_heads", default=16)
    image_size: Size = 448
    patch_size: Size = 14
    hidden_act: Gelu = "gelu"
    layer_norm_eps: Positive = field(name="norm_eps", default=1e-5)
    max_num_tiles: Annotated[int, Meta(ge=1, le=64)] = 4
    intermediate_layers_indices: tuple[int, ...] = (3, 7, 15, 23, 30)


class Mllama(VisionModelConfig, kw_only=True):
    text_config: _Text = field(default_factory=_Text)
    vision_config: _Encoder = field(default_factory=_Encoder)
    image_token_index: TokenId = 128_256

    def spec(self) -> ModelSpec:
        text, encoder = self.text_config, self.vision_config
        for name, indices, count in [
            ("cross_attention_layers", text.cross_attention_layers, text.num_hidden_layers),
            ("intermediate_layers_indices", encoder.intermediate_layers_indices, encoder.num_hidden_layers),
        ]:
            if not set(indices) <= set(range(count)):
                raise ValueError(f"{name} is {sorted(indices)}, and the layers are 0 to {count - 1}")
        vision = replace(
            encoder.spec("mllama", self.image_token_index),
            num_layers=encoder.num_hidden_layers + encoder.num_global_layers,
            cross_layers=tuple(sorted(text.cross_attention_layers)),
            max_tiles=encoder.max_num_tiles,
            num_gated_layers=encoder.num_global_layers,
            tapped_layers=encoder.intermediate_layers_indices,
        )
        spec = self._decoder_spec(text, "language_model.model", vision)
        return replace(spec, head_name="language_model.lm_head", num_extra_embeddings=_EXTRA_EMBEDDINGS)
