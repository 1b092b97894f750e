"""The settings of input processing, read from the model's files once, before its weights are downloaded."""

from dataclasses import dataclass
from pathlib import Path

from engine_wire.model.spec import ModelSpec
from engine_wire.options.config import EngineConfig

from ..models.files import ModelFiles
from ..models.generation_config import GenerationDefaults
from .chat import processors_template, read_template
from .images.settings import Idefics3Settings, MllamaSettings, read_settings


@dataclass(frozen=True)
class InputSettings:
    folder: Path  # of the tokenizer
    template: str | None  # to use instead of the tokenizer's
    defaults: GenerationDefaults
    images: Idefics3Settings | MllamaSettings | None

    @classmethod
    def read(cls, files: ModelFiles, config: EngineConfig, spec: ModelSpec) -> "InputSettings":
        return cls(
            files.tokenizer_folder,
            read_template(config.chat_template) or (processors_template(files) if spec.vision else None),
            GenerationDefaults.read(files, config, spec.vocab_size),
            read_settings(files, config, spec.vision) if spec.vision else None,
        )
