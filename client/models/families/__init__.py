"""The model families. Each file says what its config.json means for the one decoder that they share."""

from client.models.families.decoder import DecoderConfig
from client.models.families.idefics3 import Idefics3
from client.models.families.llama import Llama
from client.models.families.mistral import Mistral
from client.models.families.mllama import Mllama
from client.models.families.qwen2 import Qwen2
from client.models.families.qwen3 import Qwen3
from client.models.families.vision import VisionModelConfig

Family = type[DecoderConfig] | type[VisionModelConfig]

FAMILIES: dict[str, Family] = {
    **{f"{family.__name__}ForCausalLM": family for family in (Llama, Mistral, Qwen2, Qwen3)},
    **{f"{family.__name__}ForConditionalGeneration": family for family in (Idefics3, Mllama)},
}
