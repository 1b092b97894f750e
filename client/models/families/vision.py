"""The config.json fields that vision families share, with the defaults of transformers."""

from abc import abstractmethod
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from engine_wire.model.spec import ModelSpec

from .decoder import DecoderConfig

Layers = Annotated[int, Meta(ge=1, le=1024)]
TokenId = Annotated[int, Meta(ge=0)]
Gelu = Literal["gelu", "gelu_new", "gelu_pytorch_tanh"]


class VisionModelConfig(Struct, kw_only=True):
    dtype: str | None = None
    torch_dtype: str | None = None

    @abstractmethod
    def spec(self) -> ModelSpec:
        """Raise ValueError for an unsupported setting."""

    def _decoder_spec(self, text: DecoderConfig) -> ModelSpec:
        return replace(text, dtype=self.dtype or self.torch_dtype or text.dtype).spec()
