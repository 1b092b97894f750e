"""Multimodal input: loads and tiles a prompt's images, and places them among its tokens."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from engine_wire.errors import InvalidRequestError, StartupError
from engine_wire.model.images import Image
from engine_wire.model.spec import ModelSpec
from engine_wire.options.config import EngineConfig

from ..tokenizer import Tokenizer
from .decoding import ImageError, decode
from .fetching import Fetcher
from .settings import Idefics3Settings, MllamaSettings
from .sources import Source
from .tilers import Idefics3Tiler, MllamaTiler, Picture

_MAX_CONCURRENT_DECODES = 2  # one may take a gigabyte


class ImageReader:
    def __init__(
        self, settings: Idefics3Settings | MllamaSettings, config: EngineConfig, spec: ModelSpec, tokenizer: Tokenizer
    ) -> None:
        assert spec.vision is not None
        self.token_id = spec.vision.token_id
        self.placeholder: str = tokenizer.wrapper.convert_ids_to_tokens(self.token_id) or ""
        if tokenizer.encode(self.placeholder, add_special_tokens=False) != [self.token_id]:
            raise StartupError(f"The tokenizer of {config.model} lacks the image token, {self.token_id}.")
        self.has_cross_attention = bool(spec.cross_layers)
        self._config = config
        self._tokenizer = tokenizer
        fetcher = Fetcher(config.allowed_media_domains or ())
        # Given a prompt's URLs, it returns the function that reads each. An input worker has its own.
        self.fetch_all: Callable[[list[str]], Callable[[str], bytes]] = lambda _: fetcher.fetch
        self._decoding = threading.Semaphore(_MAX_CONCURRENT_DECODES)
        self._tiler: Idefics3Tiler | MllamaTiler
        if isinstance(settings, MllamaSettings):
            num_slots = spec.blocks_per_image(config.block_size) * config.block_size
            self._tiler = MllamaTiler(settings, spec.vision, self.placeholder, num_slots)
        else:
            self._tiler = Idefics3Tiler(settings, spec.vision, self.placeholder)

    def load(self, sources: Sequence[Source], field: str) -> list[Picture]:
        """Fetch, decode and tile the images. Fetching happens outside the semaphore, so a slow host blocks nobody."""
        if len(sources) > self._config.max_images:
            message = f"{field} has {len(sources)} images, over the limit of {self._config.max_images}"
            flag = "--language-model-only" if self._config.language_model_only else "--limit-mm-per-prompt"
            raise InvalidRequestError(f"{message} ({flag})", field)
        files, pictures, fetch = [], [], self.fetch_all([each.value for each in sources if each.is_remote])
        for source in sources:
            with _as_request_error(source, field):
                files.append(source.read(fetch))
        with self._decoding:
            for source, file in zip(sources, files, strict=True):
                with _as_request_error(source, field):
                    whole = decode(file, self._config.max_image_pixels)
                pictures.append(self._tiler.cut(whole, is_one_tile=source.is_low_detail))
        return pictures

    def expand(self, token_ids: list[int], pictures: Sequence[Picture], field: str) -> list[int]:
        """Replace each placeholder with its image's tokens, unless the prompt has them already, as a result's does."""
        positions = self._positions(token_ids)
        if len(positions) != len(pictures):
            if self.place(token_ids, pictures) is not None:
                return token_ids
            raise InvalidRequestError(
                f"The prompt has {len(positions)} of the image placeholder {self.placeholder}, and {len(pictures)} "
                f"image{'' if len(pictures) == 1 else 's'}. There must be one for each.",
                field,
            )
        expanded = list(token_ids)
        for position, picture in zip(positions[::-1], pictures[::-1], strict=True):
            expanded[position : position + 1] = self._tokenizer.encode(picture.replacement, add_special_tokens=False)
        return expanded

    def place(self, token_ids: list[int], pictures: Sequence[Picture]) -> tuple[Image, ...] | None:
        """Return the images with their positions, or None unless each has exactly one complete run of tokens."""
        images, positions = [image for picture in pictures for image in picture.images], self._positions(token_ids)
        length = self._tiler.tokens_per_image
        if len(positions) != length * len(images):
            return None
        starts = positions[::length]
        if positions != [start + offset for start in starts for offset in range(length)]:
            return None
        return tuple(replace(image, position=start) for image, start in zip(images, starts, strict=True))

    def _positions(self, token_ids: list[int]) -> list[int]:
        has_any = self.token_id in token_ids
        return [index for index, each in enumerate(token_ids) if each == self.token_id] if has_any else []


@contextlib.contextmanager
def _as_request_error(source: Source, field: str) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise InvalidRequestError(f"The image at {source.where} {error}.", field) from None
