"""The Numba JIT setup for CPU kernels: target detection, the disk cache, and primitives in LLVM IR."""

import contextlib
import functools
import hashlib
import os
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import caching, cgutils, types
from numba.core.imputils import lower_builtin
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.typing.templates import AbstractTemplate, infer_global
from numpy.typing import NDArray

from engine_wire.faults import progress
from engine_wire.system.resources import cache_folder

Array = NDArray[Any]
Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Pointer = Any
Function = TypeVar("Function", bound=Callable[..., Any])

I32, I64 = ir.IntType(32), ir.IntType(64)
CACHE_LINE_BYTES = 64

# Numba's target rather than the host, so that NUMBA_CPU_FEATURES can name a lesser CPU.
_TARGET = cpu_target.target_context.codegen().magic_tuple()
FEATURES = frozenset(name[1:] for name in _TARGET[2].split(",") if name.startswith("+"))
MACHINE = platform.machine()


def instruction_set() -> str:
    """Name the vector instructions that the kernels use; raise if they cannot run here."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    if MACHINE == "aarch64":
        return "NEON"
    if MACHINE == "x86_64" and {"avx2", "fma"} <= FEATURES:
        return "AVX-512" if "avx512f" in FEATURES else "AVX2"
    raise RuntimeError(f"this {MACHINE} CPU has neither AVX2 with FMA nor NEON")


def _cache_directory() -> Path | None:
    """Return a directory named by a hash of all sources, since Numba misses edits to a callee in another file."""
    digest = hashlib.sha256(repr((_TARGET, numba.__version__, sys.version)).encode())
    for source in [*sorted(Path(__file__).parent.glob("*.py")), Path(progress.__file__)]:
        digest.update(source.read_bytes())
    root = os.environ.get("NUMBA_CACHE_DIR") or cache_folder() / "kernels"
    directory = Path(root, digest.hexdigest()[:16])
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return directory if os.access(directory, os.W_OK) else None


CACHE_DIRECTORY = _cache_directory()


class _Locator(caching.UserProvidedCacheLocator):  # type: ignore[misc]
    @classmethod
    def get_suitable_cache_subpath(cls, _source: str) -> str:
        """Share the cache between installs; Numba would keep a folder per source location."""
        return ""


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    def load_overload(self, signature: Any, context: Any) -> Any:
        """Skip Numba's import of all that it can compile, which takes longer than the load, at every engine start."""
        rtsys.initialize(context)
        return self._load_overload(signature, context)


# Without Numba's runtime a kernel cannot allocate, and threads share no reference counts.
# Without fastmath, additions happen in the order written.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, and keep its code on disk."""
    numba.config.CACHE_DIR = str(CACHE_DIRECTORY or "")
    numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.{_Locator.__name__}"
    dispatcher = numba.njit(**_OPTIONS)(function)
    if CACHE_DIRECTORY:
        dispatcher._cache = _Cache(function)
    return cast(Function, dispatcher)


def routine(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


@dataclass(frozen=True)
class CodegenContext:
    """The LLVM builder for a primitive, and the Numba types of its arguments."""

    context: Any
    builder: ir.IRBuilder
    types: tuple[Any, ...]

    def call(self, name: str, result: ir.Type, *arguments: ir.Value, fixed: int = 0) -> ir.Value:
        """Call an LLVM or libc function; a variadic one declares its `fixed` parameters."""
        parameters = [argument.type for argument in arguments[: fixed or None]]
        signature = ir.FunctionType(result, parameters, var_arg=bool(fixed))
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, arguments)


Emitter = Callable[..., ir.Value | None]


def define(key: Callable[..., Any], result_of: Callable[..., Any], emit: Emitter, *pattern: Any) -> None:
    """Make calls to `key` in a kernel emit IR. `result_of` returns None for unsupported types."""

    def generic(_self: Any, arguments: tuple[Any, ...], _keywords: Any) -> Any:
        plain = [types.unliteral(argument) for argument in arguments]
        result = result_of(*plain)
        return None if result is None else result(*plain)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        value = emit(CodegenContext(context, builder, signature.args), *values)
        return context.get_dummy_value() if value is None else value

    template = type("Typing", (AbstractTemplate,), {"key": key, "generic": generic})
    infer_global(key, types.Function(template))
    lower_builtin(key, *(pattern or [types.VarArg(types.Any)]))(lower)


def primitive(result: Any = types.void) -> Callable[[Emitter], Callable[..., Any]]:
    """Turn `emit(codegen, *values)` into a function for kernels.

    `result` is a Numba type, or a function from the arguments' types to one.
    """

    def decorate(emit: Emitter) -> Callable[..., Any]:
        @functools.wraps(emit)
        def handle(*_arguments: Any) -> Any:
            raise TypeError(f"{emit.__name__} can be called only from a kernel")

        define(handle, (lambda *_: result) if isinstance(result, types.Type) else result, emit)
        return handle

    return decorate


@primitive(lambda array, *_: types.CPointer(array.dtype))
def at(codegen: CodegenContext, array: ir.Value, *indices: ir.Value) -> ir.Value:
    """Return the address of array[indices], unchecked. Missing indices are zero."""
    kind = codegen.types[0]
    view = codegen.context.make_array(kind)(codegen.context, codegen.builder, array)
    padded = [*indices, *[I64(0)] * (kind.ndim - len(indices))]
    return cgutils.get_item_pointer(codegen.context, codegen.builder, kind, view, padded)


@primitive(types.int64)
def address_of(codegen: CodegenContext, pointer: ir.Value) -> ir.Value:
    return codegen.builder.ptrtoint(pointer, I64)


@primitive(types.CPointer(types.int64))
def word_at(codegen: CodegenContext, address: ir.Value) -> ir.Value:
    return codegen.builder.inttoptr(address, I64.as_pointer())


def emit_fetch(codegen: CodegenContext, address: ir.Value) -> None:
    """Prefetch a cache line. This is only a hint, so any address is safe."""
    convert = codegen.builder.inttoptr if address.type == I64 else codegen.builder.bitcast
    codegen.call("llvm.prefetch.p0", ir.VoidType(), convert(address, cgutils.voidptr_t), I32(0), I32(3), I32(1))


@primitive()
def fetch(codegen: CodegenContext, address: ir.Value, num_bytes: ir.Value) -> None:
    with cgutils.for_range_slice(codegen.builder, I64(0), num_bytes, I64(CACHE_LINE_BYTES)) as (offset, _):
        emit_fetch(codegen, codegen.builder.add(address, offset))


@primitive(lambda pointer, _count: pointer)
def shift(codegen: CodegenContext, pointer: ir.Value, count: ir.Value) -> ir.Value:
    """Advance a pointer by `count` elements."""
    return codegen.builder.gep(pointer, [count])
