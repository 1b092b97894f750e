"""The config.json fields that vision families share. A family's defaults are those of its class in transformers."""

from abc import abstractmethod
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from engine_wire.model.spec import ModelSpec

from .decoder import DecoderConfig
from .rope import Size

Layers = Annotated[int, Meta(ge=1, le=1024)]
TokenId = Annotated[int, Meta(ge=0)]
Gelu = Literal["gelu", "gelu_new", "gelu_pytorch_tanh"]


class EncoderConfig(Struct, kw_only=True):
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Layers
    image_size: Size
    patch_size: Size
    hidden_act: Gelu
    num_channels: Literal[3] = 3


class VisionModelConfig(Struct, kw_only=True):
    dtype: str | None = None
    torch_dtype: str | None = None

    @abstractmethod
    def spec(self) -> ModelSpec:
        """Build the ModelSpec. Raise ValueError for a setting that is not supported."""

    def _decoder_spec(self, text: DecoderConfig) -> ModelSpec:
        return replace(text, dtype=self.dtype or self.torch_dtype or text.dtype).spec()
