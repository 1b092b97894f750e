"""From the images of a prompt to tiles for the encoder, each with its place among the tokens."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from engine_wire.errors import InvalidRequestError, StartupError
from engine_wire.model.images import Image
from engine_wire.model.spec import ModelSpec
from engine_wire.options.config import EngineConfig

from ...models.files import ModelFiles
from ..tokenizer import Tokenizer
from .decoding import ImageError, decode
from .fetching import Fetcher
from .settings import MllamaSettings, read_settings
from .sources import Source
from .tilers import Idefics3Tiler, MllamaTiler, Picture

_DECODED_AT_ONCE = 2  # one may take a gigabyte


class ImageReader:
    def __init__(self, files: ModelFiles, config: EngineConfig, spec: ModelSpec, tokenizer: Tokenizer) -> None:
        assert spec.vision is not None
        self.token_id = spec.vision.token_id
        self.placeholder: str = tokenizer.wrapper.convert_ids_to_tokens(self.token_id) or ""
        if tokenizer.encode(self.placeholder, add_special_tokens=False) != [self.token_id]:
            raise StartupError(f"The tokenizer of {config.model} lacks the image token, {self.token_id}.")
        self.are_attended = bool(spec.cross_layers)
        self._config = config
        self._tokenizer = tokenizer
        self._fetcher = Fetcher(config.allowed_media_domains or ())
        self._turns = threading.Semaphore(_DECODED_AT_ONCE)
        self._tiler: Idefics3Tiler | MllamaTiler
        if isinstance(settings := read_settings(files, config, spec.vision), MllamaSettings):
            num_slots = spec.blocks_per_image(config.block_size) * config.block_size
            self._tiler = MllamaTiler(settings, spec.vision, self.placeholder, num_slots)
        else:
            self._tiler = Idefics3Tiler(settings, spec.vision, self.placeholder)

    def load(self, sources: Sequence[Source], field: str) -> list[Picture]:
        """It blocks. A slow host holds up nobody else, since all is fetched before the wait for a turn."""
        if len(sources) > self._config.max_images:
            message = f"{field} has {len(sources)} images, over the limit of {self._config.max_images}"
            raise InvalidRequestError(f"{message} (--limit-mm-per-prompt)", field)
        files, pictures = [], []
        for source in sources:
            with _blaming(source, field):
                files.append(source.read(self._fetcher))
        with self._turns if sources else contextlib.nullcontext():
            for source, file in zip(sources, files, strict=True):
                with _blaming(source, field):
                    whole = decode(file, self._config.max_image_pixels)
                pictures.append(self._tiler.cut(whole, is_one_tile=source.is_low_detail))
        return pictures

    def expand(self, token_ids: list[int], pictures: Sequence[Picture], field: str) -> list[int]:
        """Give each picture its tokens. A prompt may also have them already, as that of an earlier result does."""
        places = self._places(token_ids)
        if len(places) != len(pictures):
            if self.place(token_ids, pictures) is not None:
                return token_ids
            raise InvalidRequestError(
                f"The prompt has {len(places)} of the image placeholder {self.placeholder}, and {len(pictures)} "
                f"image{'' if len(pictures) == 1 else 's'}. There must be one for each.",
                field,
            )
        expanded = list(token_ids)
        for place, picture in zip(places[::-1], pictures[::-1], strict=True):
            expanded[place : place + 1] = self._tokenizer.encode(picture.stand_in, add_special_tokens=False)
        return expanded

    def place(self, token_ids: list[int], pictures: Sequence[Picture]) -> tuple[Image, ...] | None:
        """The images with their positions, or None unless the prompt has exactly one whole run of tokens for each."""
        images, places = [image for picture in pictures for image in picture.images], self._places(token_ids)
        length = self._tiler.tokens_per_image
        if len(places) != length * len(images):
            return None
        starts = places[::length]
        if places != [start + offset for start in starts for offset in range(length)]:
            return None
        return tuple(replace(image, position=start) for image, start in zip(images, starts, strict=True))

    def _places(self, token_ids: list[int]) -> list[int]:
        has_any = self.token_id in token_ids
        return [place for place, token_id in enumerate(token_ids) if token_id == self.token_id] if has_any else []


@contextlib.contextmanager
def _blaming(source: Source, field: str) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise InvalidRequestError(f"The image at {source.where} {error}.", field) from None
