"""The version of the installed distribution."""

import functools
import importlib.metadata


@functools.cache
def version() -> str:
    try:
        return importlib.metadata.version("lockstep-engine")
    except importlib.metadata.PackageNotFoundError:  # run from a checkout that was never installed
        return "unknown"
