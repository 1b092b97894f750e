"""The host checks of `lockstep doctor`, which need no ranks."""

import mmap
import os
import platform
import resource
import shutil
import site
import tempfile
from importlib.machinery import PathFinder
from pathlib import Path

import engine_wire
from client.incidents.files import IncidentFolder
from engine_wire.messages.doctor import Check
from engine_wire.options.config import EngineConfig
from engine_wire.system.resources import cache_folder, has_gpu_driver, usable_cores

_FEATURES = {
    "avx2": "AVX2",
    "fma": "FMA",
    "avx512f": "AVX-512",
    "avx512_bf16": "bf16 dot products",
    "avx512_vnni": "VNNI",
    "asimd": "NEON",
}
_PACKAGES = ("client", "engine_proc", "engine_wire", "launcher", "workers")
_TRIAL_BYTES = 2**26
_NCCL_SHM_BYTES = 2**30


def check_cpu(config: EngineConfig, cpuinfo: str) -> Check:
    words, num_cores = set(cpuinfo.split()), usable_cores()
    features = [name for flag, name in _FEATURES.items() if flag in words]
    found = f"{num_cores} usable cores of {platform.machine()}, with {', '.join(features) or 'no vector instructions'}."
    if not ({"avx2", "fma"} <= words or "asimd" in words):
        remedy = "The CPU kernels need AVX2 with FMA, or NEON. In a virtual machine, pass the host's CPU through."
        return Check("cpu", "warning", found, remedy)
    if config.distributed_executor_backend == "mp" and config.tp * (config.threads_per_rank or 1) > num_cores:
        return Check("cpu", "warning", found, "The ranks will compete for them. Fewer ranks or threads are faster.")
    return Check("cpu", "ok", found)


def check_shared_memory(config: EngineConfig) -> Check:
    limits = {"ulimit -f": resource.RLIMIT_FSIZE, "ulimit -v": resource.RLIMIT_AS}
    if capped := [name for name, limit in limits.items() if resource.getrlimit(limit)[0] != resource.RLIM_INFINITY]:
        found = f"{' and '.join(capped)} will count the weights and the whole KV cache, used or not."
        return Check("shared memory", "warning", found, "Lift that limit, and cap memory with a cgroup.")
    try:
        with open(os.memfd_create("lockstep-doctor"), "r+b") as file:
            file.truncate(_TRIAL_BYTES)
            mmap.mmap(file.fileno(), _TRIAL_BYTES, mmap.MAP_SHARED | mmap.MAP_POPULATE).close()
    except OSError as error:
        remedy = "Allow memfd_create in the seccomp profile, or the unit's SystemCallFilter."
        return Check("shared memory", "failed", f"A memory file cannot be made: {error}", remedy)
    if config.tp > 1 and config.device != "cpu" and has_gpu_driver():
        free_bytes = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
        if free_bytes < _NCCL_SHM_BYTES:
            found = f"/dev/shm has {free_bytes / 2**20:,.0f} MiB free, and NCCL may need more."
            return Check("shared memory", "warning", found, "Give it 1 GiB: in Docker, --shm-size 1g.")
    return Check("shared memory", "ok", "Memory files can be made and mapped.")


def check_names() -> Check:
    root = Path(engine_wire.__file__).resolve().parent.parent
    folders = [os.getcwd(), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), *site.getsitepackages()]
    specs = (PathFinder.find_spec(name, [folder]) for folder in folders for name in _PACKAGES)
    paths = (Path(spec.origin).resolve() for spec in specs if spec and spec.origin)
    if shadowing := dict.fromkeys(str(path) for path in paths if path.parent.parent != root):
        remedy = "The server ignores them, but your own program may import one in place of ours. Rename them."
        return Check("package names", "warning", f"These have our names: {', '.join(shadowing)}", remedy)
    return Check("package names", "ok", "Nothing shadows them, here or on PYTHONPATH.")


def check_folders(config: EngineConfig) -> Check:
    kernels = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder())
    for folder, consequence in [
        (IncidentFolder(config.incident_dir).path, "No incident will be saved. Give --incident-dir."),
        (kernels, "Every start will compile the kernels. Set XDG_CACHE_HOME."),
    ]:
        try:
            nearest = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            return Check("folders", "failed", f"Cannot write to {folder}: {error.strerror}.", consequence)
    return Check("folders", "ok", "Incidents and compiled kernels can be saved.")
