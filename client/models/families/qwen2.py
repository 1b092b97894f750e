"""Qwen2 and 2.5: biases on queries, keys and values, and a sliding window in the later layers if it is turned on."""

from typing import Literal

from engine_wire.model.spec import QKV

from .decoder import DecoderConfig
from .rope import Size


class Qwen2(DecoderConfig, kw_only=True):
    max_position_embeddings: Size = 32_768
    num_key_value_heads: Size | None = 32
    use_sliding_window: bool | None = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28  # despite its name, the first layer that has a window
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def biased(self) -> tuple[str, ...]:
        return QKV

    def windows(self) -> tuple[int, ...]:
        if not (self.use_sliding_window and self.sliding_window):
            return ()
        slides = [index >= self.max_window_layers for index in range(self.num_hidden_layers)]
        if self.layer_types is not None:
            if len(self.layer_types) != len(slides):
                raise ValueError(f"layer_types names {len(self.layer_types)} layers of {len(slides)}")
            slides = [kind == "sliding_attention" for kind in self.layer_types]
        return tuple(self.sliding_window if has_window else 0 for has_window in slides)
