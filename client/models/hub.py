"""Downloads model files from the Hugging Face Hub, through its cache."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub  # only this: it loads each of its names on first use, which keeps the start fast

from engine_wire.errors import StartupError

from ..telemetry.log import log

_HUB_TIMEOUT_S = 5.0


@dataclass(frozen=True)
class Repo:
    """A Hub id, or for a local model its folder."""

    name: str
    revision: str | None = None
    cache_dir: str | None = None
    flag: str = "--model"  # that named it

    def __str__(self) -> str:
        return f"{self.name} at revision {self.revision}" if self.revision else self.name

    def look_up(self, name: str, revision: str | None) -> object:
        """Return a cached file's path, None if it is not cached, or a mark if it is known not to exist."""
        return huggingface_hub.try_to_load_from_cache(self.name, name, self.cache_dir, revision)


def cached_snapshot(model: Repo, marker: str) -> Path | None:
    """Return the cache's folder for this revision if it has the file `marker`, however much else is there."""
    with contextlib.suppress(ValueError):  # a malformed id, which the download reports
        if isinstance(config := model.look_up(marker, model.revision), str):
            return Path(config).parent
    return None


def fetch_files(model: Repo, patterns: Sequence[str], snapshot: Path | None) -> Path:
    """Return a folder with every file of the model that matches: `snapshot` completed, or else its revision.

    The Hub is not asked if the cache's list of the repository shows that the snapshot has them all.
    """
    missing = _missing(model, patterns, snapshot) if snapshot else None
    if snapshot and missing == []:
        return snapshot
    log.info("Looking for %s on the Hugging Face Hub", model)
    revision = snapshot.name if snapshot else model.revision
    if snapshot and (reason := _why_unreachable(model, snapshot.name)):
        if missing := missing or _unknown_settings(model, snapshot):
            raise _incomplete(model, snapshot, missing, reason)
        return snapshot
    try:
        folder = Path(
            huggingface_hub.snapshot_download(
                model.name, revision=revision, cache_dir=model.cache_dir, allow_patterns=list(patterns)
            )
        )
    except huggingface_hub.errors.RevisionNotFoundError:
        raise StartupError(f"{model.name} has no branch, tag or commit {revision!r} on the Hugging Face Hub.") from None
    except Exception as error:
        if snapshot:
            raise _incomplete(model, snapshot, missing or ["some files"], first_line(error)) from None
        raise StartupError(
            f"{model.flag} {model.name!r} is not a folder, and cannot be fetched from the Hugging Face Hub"
            f"{f' at revision {revision!r}' if revision else ''}. Check the name and the network, and set HF_TOKEN if "
            f"the model is gated. ({first_line(error)})"
        ) from None
    # With no list of the repository, the Hub was out of reach, and this is whatever the cache had.
    if _missing(model, patterns, folder) is None and (unknown := _unknown_settings(model, folder)):
        raise _incomplete(model, folder, unknown, "it does not answer")
    return folder


def fetch_file(model: Repo, name: str, snapshot: Path) -> None:
    """Download a weight file on this thread. With snapshot_download's pool, Ctrl-C and exit would wait for it."""
    log.info("Downloading %s of %s", name, model)
    try:
        huggingface_hub.hf_hub_download(model.name, name, revision=snapshot.name, cache_dir=model.cache_dir)
    except Exception as error:
        raise StartupError(f"Cannot download {name} of {model}: {first_line(error)}") from None


def close_hub_session() -> None:
    """Close idle connections, which would end in CLOSE_WAIT. They are process-wide, so only a server may do it."""
    huggingface_hub.close_session()


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def _missing(model: Repo, patterns: Sequence[str], snapshot: Path) -> list[str] | None:
    """Return the matching files that the snapshot lacks, or None if the cache has no list of the repository."""
    try:
        files = huggingface_hub.get_cached_repo_tree(model.name, revision=snapshot.name, cache_dir=model.cache_dir)
    except huggingface_hub.errors.CachedRepoTreeNotFoundError:
        return None
    wanted = [file.path for file in files if any(fnmatch(file.path, pattern) for pattern in patterns)]
    return [name for name in wanted if not (snapshot / name).is_file()]


def _why_unreachable(model: Repo, revision: str) -> str | None:
    """Probe with a timeout. snapshot_download has none, so dropped packets would stall a cached model."""
    try:
        huggingface_hub.model_info(model.name, revision=revision, timeout=_HUB_TIMEOUT_S)
    except Exception as error:
        return first_line(error)
    return None


def _unknown_settings(model: Repo, snapshot: Path) -> list[str]:
    """Return the optional files that are neither cached nor known not to exist.

    The model would load without them, but with no chat template or the wrong end-of-sequence tokens.
    """
    names, config = ["tokenizer_config.json", "generation_config.json"], snapshot / "tokenizer_config.json"
    has_template = config.exists() and b'"chat_template"' in config.read_bytes()
    if not (has_template or (snapshot / "chat_template.json").exists()):
        names.append("chat_template.jinja")
    return [name for name in names if not model.look_up(name, snapshot.name)]


def _incomplete(model: Repo, snapshot: Path, names: Sequence[str], reason: str) -> StartupError:
    return StartupError(
        f"The cached copy of {model} lacks {', '.join(names)}, and the Hugging Face Hub cannot supply the rest "
        f"({reason}). Start once with the Hub in reach. To serve the copy as it is, give {model.flag} {snapshot}."
    )
