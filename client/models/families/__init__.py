"""The supported architectures. Each file maps a family's config.json to the one decoder that they share."""

from .decoder import DecoderConfig
from .idefics3 import Idefics3
from .llama import Llama
from .mistral import Mistral
from .mllama import Mllama
from .qwen2 import Qwen2
from .qwen3 import Qwen3
from .vision import VisionModelConfig

Family = type[DecoderConfig] | type[VisionModelConfig]

FAMILIES: dict[str, Family] = {
    **{f"{family.__name__}ForCausalLM": family for family in (Llama, Mistral, Qwen2, Qwen3)},
    **{f"{family.__name__}ForConditionalGeneration": family for family in (Idefics3, Mllama)},
}
