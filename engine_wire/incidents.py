"""The record of a fault. It holds no prompt text and no token ids."""

import secrets
import time
from typing import Literal

from msgspec import Struct, field

from engine_wire.progress import Progress

IncidentKind = Literal["rank_dead", "rank_hung", "rank_error", "desync", "link", "engine_dead", "engine_hung"]


def _new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"


class Incident(Struct, frozen=True, kw_only=True):
    """Users keep these as files: add fields with defaults, and raise the version for any other change."""

    format_version: int = 1
    id: str = field(default_factory=_new_id)
    created: float = field(default_factory=time.time)
    kind: IncidentKind
    ranks: tuple[int, ...]  # the culprits
    epoch: int
    step: int
    summary: str
    detected_after_s: float
    recovered_after_s: float | None = None
    progress: dict[int, Progress] = {}
    stacks: dict[int, str] = {}
