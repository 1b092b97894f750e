"""Log set-up and formats, text or JSON. Each line names its process and the ranks that it is about."""

import atexit
import datetime
import io
import json
import logging
import os
import sys
import warnings
from typing import Annotated, Any, Literal

from msgspec import Struct

from client.telemetry.log import access_log, log, log_queue, stats_log
from engine_wire.options.fields import about


class LogConfig(Struct, frozen=True, kw_only=True):
    log_format: Annotated[Literal["text", "json"], about("With `json`, each line of the log is one object.")] = "text"
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        about("The least level that is logged. `debug` adds probes, and what the engine does with each request."),
    ] = "info"
    disable_access_log: Annotated[
        bool, about("Leave out the line for each HTTP request.", "--disable-uvicorn-access-log")
    ] = False
    disable_log_stats: Annotated[bool, about("Leave out the line of statistics.")] = False


def set_up_logging(config: LogConfig) -> None:
    """Send every logger's records, uvicorn's included, through the log queue to stderr."""
    # A blocked write must hold no lock that the exit or a fork needs: a buffer's, or the one that `shutdown` takes.
    stream = sys.stderr and io.TextIOWrapper(io.FileIO(2, "w", False), errors="backslashreplace", write_through=True)
    atexit.unregister(logging.shutdown)
    handler = logging.StreamHandler(stream)
    handler.addFilter(log_queue.divert)
    handler.setFormatter(_Json() if config.log_format == "json" else _Text())
    logging.basicConfig(handlers=[handler], force=True)
    log_queue.start()
    log.setLevel(config.log_level.upper())
    access_log.disabled, stats_log.disabled = config.disable_access_log, config.disable_log_stats
    logging.captureWarnings(True)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # read when huggingface_hub is imported
    warnings.filterwarnings("ignore", module="PIL")  # they are about callers' files


def _origin_of(record: logging.LogRecord) -> dict[str, Any]:
    """Return the fields that `origin` in client/telemetry/log.py attached, with defaults."""
    return {"process": "client", "pid": record.process, **getattr(record, "origin", {})}


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        origin = _origin_of(record)
        ranks = "".join(f", rank {rank}" for rank in origin.get("ranks", ()))
        source = f"[{origin['process']} {origin['pid']}{ranks}]"
        return f"{self.formatTime(record, '%H:%M:%S')} {record.levelname} {source} {super().format(record)}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds")
        fields = {"time": moment, "level": record.levelname.lower(), **_origin_of(record)}
        return json.dumps(fields | getattr(record, "fields", {}) | {"message": super().format(record)})
