"""Logs the progress of a model download, in place of huggingface_hub's progress bars."""

import contextlib
import glob
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from client.telemetry.log import log
from engine_wire.options.config import EngineConfig

_PERIOD_S = 5.0


def log_downloads(config: EngineConfig, is_over: Callable[[], bool]) -> None:
    """Watch the model's folder in the Hub cache from a thread, until `is_over`."""
    if os.path.isdir(config.model):
        return
    from huggingface_hub import constants, utils

    utils.logging.get_logger().handlers.clear()  # its own would print each warning again, raw
    cache = os.path.expanduser(config.download_dir or constants.HF_HUB_CACHE)
    blobs = Path(cache, f"models--{config.model.replace('/', '--')}", "blobs")
    threading.Thread(target=_watch, args=(blobs, is_over), name="downloads", daemon=True).start()


def _watch(blobs: Path, is_over: Callable[[], bool]) -> None:
    """Log only the files that grow, since a killed download leaves its partial file behind."""
    sizes = _partial_sizes(blobs)
    while not is_over():
        time.sleep(_PERIOD_S)
        before, sizes = sizes, _partial_sizes(blobs)
        for name, size in sizes.items():
            if (gain := size - before.get(name, 0)) > 0:
                log.info("Downloaded %.0f MB of this file so far, at %.1f MB/s", size / 1e6, gain / 1e6 / _PERIOD_S)


def _partial_sizes(blobs: Path) -> dict[str, int]:
    sizes = {}
    for name in glob.glob("*.incomplete", root_dir=blobs):
        with contextlib.suppress(OSError):  # a file is renamed when it is complete
            sizes[name] = (blobs / name).stat().st_size
    return sizes
