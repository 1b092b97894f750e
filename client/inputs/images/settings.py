"""The image processor's settings, with the overrides of --mm-processor-kwargs."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from engine_wire.errors import InvalidRequestError, StartupError
from engine_wire.model.images import VisionSpec
from engine_wire.options.config import EngineConfig
from engine_wire.options.fields import convert

from ...models.files import ModelFiles

_Edge = Annotated[int, Meta(ge=1, le=2**16)]
_Resampling = Literal[0, 1, 2, 3, 4, 5]  # Pillow's numbers
_Std = Annotated[float, Meta(gt=0)]
_BY_CHANNEL = Meta(min_length=3, max_length=3)


class _LongestEdge(Struct, frozen=True):
    longest_edge: _Edge


class _Size(Struct, frozen=True):
    height: _Edge
    width: _Edge


class _Settings(Struct, kw_only=True):
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: float | Annotated[tuple[float, ...], _BY_CHANNEL] = 0.5
    image_std: _Std | Annotated[tuple[_Std, ...], _BY_CHANNEL] = 0.5

    def with_pixel_scales(self, vision: VisionSpec) -> VisionSpec:
        given = (self.image_mean, self.image_std) if self.do_normalize else (0.0, 1.0)
        means, stds = (each if isinstance(each, tuple) else (each,) * 3 for each in given)
        return replace(
            vision,
            pixel_scales=tuple((self.rescale_factor if self.do_rescale else 1) / std for std in stds),
            pixel_shifts=tuple(-mean / std for mean, std in zip(means, stds, strict=True)),
        )


class Idefics3Settings(_Settings, kw_only=True):
    do_resize: bool = True
    size: _LongestEdge = _LongestEdge(4 * 364)
    do_image_splitting: bool = True
    max_image_size: _LongestEdge = _LongestEdge(364)
    resample: _Resampling = 1

    def mismatch(self, vision: VisionSpec) -> str | None:
        if (edge := self.max_image_size.longest_edge) != vision.tile_size:
            return f"max_image_size is {edge}, and the encoder takes tiles of {vision.tile_size} pixels"
        return None


class MllamaSettings(_Settings, kw_only=True):
    size: _Size = _Size(224, 224)
    max_image_tiles: Annotated[int, Meta(ge=1)] = 4
    resample: _Resampling = 2

    def mismatch(self, vision: VisionSpec) -> str | None:
        if self.size != _Size(vision.tile_size, vision.tile_size):
            return f"size is {msgspec.to_builtins(self.size)}, and the encoder takes tiles of {vision.tile_size} pixels"
        if self.max_image_tiles > vision.max_tiles:
            return f"max_image_tiles is {self.max_image_tiles}, and the encoder takes at most {vision.max_tiles}"
        return None


def read_settings(files: ModelFiles, config: EngineConfig, vision: VisionSpec) -> Idefics3Settings | MllamaSettings:
    """Read the settings from processor_config.json (transformers 5) or preprocessor_config.json (4)."""
    stored: Any = files.read_settings("processor_config.json").get("image_processor")
    if not isinstance(stored := stored or files.read_settings("preprocessor_config.json"), dict) or not stored:
        raise StartupError(
            f"{config.model} has no preprocessor_config.json, which its processor's save_pretrained writes."
        )
    kind, given = MllamaSettings if vision.family == "mllama" else Idefics3Settings, config.mm_processor_kwargs or {}
    if unknown := sorted(given.keys() - set(kind.__struct_fields__)):
        raise StartupError(
            f"--mm-processor-kwargs has {unknown[0]!r}; this model takes {', '.join(kind.__struct_fields__)}."
        )
    source = f"The image processor of {config.model}" + (", under --mm-processor-kwargs," if given else "")
    try:
        settings = convert({name: value for name, value in (stored | given).items() if value is not None}, kind)
    except InvalidRequestError as error:
        raise StartupError(f"{source} is not valid: {error}.") from None
    assert isinstance(settings, Idefics3Settings | MllamaSettings)
    if mismatch := settings.mismatch(vision):
        raise StartupError(f"{source} does not suit the model: {mismatch}.")
    return settings
