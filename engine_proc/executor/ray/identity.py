"""A host's network interface, and the fingerprint of the code, libraries and weights that all hosts must share."""

import hashlib
import importlib.metadata
import ipaddress
import os
import socket
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

import psutil

from engine_wire.errors import StartupError
from engine_wire.model.tensor_files import TensorFileError, read_index

_ROOT = Path(__file__).resolve().parents[3]
_SOURCES = ("engine_proc", "engine_wire", "workers")
_PACKAGES = ("llguidance", "llvmlite", "msgspec", "numba", "numpy", "torch", "triton")
_SAMPLE_BYTES = 4096


def find_interface(name: str | None, ray_ip: str) -> tuple[str, str]:
    """Return the interface's name and address. Like gloo, prefer IPv4."""
    usable = {
        interface: [
            each.address
            for each in sorted(addresses, key=lambda each: each.family)
            if each.family == socket.AF_INET
            or (each.family == socket.AF_INET6 and not ipaddress.ip_address(each.address).is_link_local)
        ]
        for interface, addresses in psutil.net_if_addrs().items()
    }
    for interface, addresses in usable.items():
        if (name is None and ray_ip in addresses) or (name == interface and addresses):
            return interface, addresses[0] if name else ray_ip
    problem = f"no interface {name} with an address" if name else f"no interface with its Ray address, {ray_ip}"
    listed = ", ".join(interface for interface, addresses in usable.items() if addresses)
    raise StartupError(f"it has {problem}. Give --network-interface one of {listed}")


def fingerprint(files: Iterable[str]) -> dict[str, str]:
    code = hashlib.sha256()
    for path in sorted(path for package in _SOURCES for path in (_ROOT / package).rglob("*.py")):
        code.update(path.read_bytes())
    found = {"Lockstep's code": code.hexdigest()[:12], "Python": "{}.{}".format(*sys.version_info)}
    for package in _PACKAGES:
        try:  # the engine's host may have a build without CUDA, and so no Triton
            found[package] = importlib.metadata.version(package).partition("+")[0]
        except importlib.metadata.PackageNotFoundError:
            found |= {} if package == "triton" else {package: "missing"}
    return found | {path: _digest(path) for path in files}


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    return [
        f"{name} is {theirs[name]} there and {value} here"
        for name, value in ours.items()
        if theirs.get(name, value) != value
    ]


def _digest(path: str) -> str:
    """Hash the index and the start, middle and end of each tensor. The agent checks the rest as it loads."""
    try:
        with open(path, "rb") as file:
            index = read_index(file)
            digest = hashlib.sha256(repr(index).encode())
            for tensor in index.values():
                last = max(tensor.start, tensor.stop - _SAMPLE_BYTES)
                for start in (tensor.start, (tensor.start + last) // 2, last):
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
            return digest.hexdigest()[:12]
    except FileNotFoundError:
        return "missing"
    except (OSError, TensorFileError):
        return "unreadable"
