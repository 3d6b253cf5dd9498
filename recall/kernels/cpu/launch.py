"""Compiling Numba kernels, and calling them on torch tensors with torch's thread count."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path
from types import FunctionType
from typing import Any, ParamSpec, TypeAlias, TypeVar

import llvmlite.binding as llvm
import numba
import numpy as np
import numpy.typing as npt
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.core.caching import FunctionCache, NullCache
from numba.extending import intrinsic
from torch import Tensor

from recall.errors import InputError
from recall.provenance.hashing import data_sha256

P = ParamSpec("P")
R = TypeVar("R")
Array: TypeAlias = npt.NDArray[Any]
Kernel: TypeAlias = Callable[..., Any]

_INLINED = {"error_model": "numpy", "forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# These count no references, which would be calls in the middle of a loop. So they may not allocate or return an array.
inner: Callable[[Kernel], Kernel] = numba.njit(**_INLINED, _nrt=False)
_allocating: Callable[[Kernel], Kernel] = numba.njit(**_INLINED)
signed: Callable[[Any], int] = numba.int64  # a `prange` index is unsigned, and mixing signs gives floats

_WORDS = {torch.float16: torch.int16, torch.bfloat16: torch.uint16}
_AUTOMATIC_THREADING = ("comprehension", "reduction", "inplace_binop", "setitem", "numpy")


@intrinsic
def _align_stack(typing: Any) -> Any:
    """Starts the frame of the function that it is inlined into on a cache line.

    LLVM otherwise leaves the vectors that it spills wherever a thread's stack happens to stand. In some processes and
    threads they then straddle cache lines, which makes a scan 40% slower.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        slot = cgutils.alloca_once(builder, ir.IntType(8))
        slot.align = 64
        builder.asm(ir.FunctionType(ir.VoidType(), [slot.type]), "", "r", [slot], side_effect=True)

    return numba.void(), emit


@_allocating
def aligned_empty(size: int) -> Array:
    """FP32 that starts on a cache line. Numba's own start on half of one, which splits every 16-lane access.

    Every kernel that has more vectors than registers takes its room from here, so this also aligns its stack.
    """
    _align_stack()
    room = np.empty(size + 16, np.float32)
    first = (64 - signed(room.ctypes.data) % 64) // 4
    return room[first : first + size]


@_allocating
def aligned_zeros(size: int) -> Array:
    room = aligned_empty(size)
    for i in range(size):
        room[i] = 0
    return room


@cache
def _source(module: str) -> tuple[str, list[str]]:
    """Returns the text of one of Recall's modules, and the names that it imports, of which some are modules."""
    path = Path(__file__).parents[3].joinpath(*module.split(".")).with_suffix(".py")
    text = path.read_text(encoding="utf-8") if path.is_file() else ""
    imports = re.findall(r"^from (recall[\w.]*) import (.*)", text, re.MULTILINE)
    found = []
    for origin, names in imports:
        found.append(origin)
        found += [f"{origin}.{name}" for name in names.split(", ")]
    return text, found


def _sha256_with_imports(module: str) -> str:
    texts: dict[str, str] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        if name not in texts:
            texts[name], imported = _source(name)
            waiting += imported
    return data_sha256(texts)


class _Cache(FunctionCache):
    """Numba's cache on disk, except that a file which is damaged or cannot be written only costs a compilation."""

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except Exception as error:  # unpickling damaged bytes can raise anything
            warnings.warn(
                f"compiling a kernel again: its cache in {self.cache_path} is damaged ({error!r})", stacklevel=1
            )
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *arguments: Any) -> None:
        try:
            super().save_overload(*arguments)
        except Exception as error:
            warnings.warn(f"a compiled kernel could not be kept in {self.cache_path}: {error!r}", stacklevel=1)


@cache  # Numba resets Python's record of which warnings were shown
def _warn_of_no_cache() -> None:
    warnings.warn(
        "each process compiles the CPU kernels anew, because neither the package nor the home folder is writable; "
        "set NUMBA_CACHE_DIR to a folder that is",
        stacklevel=1,
    )


class _NoCache(NullCache):
    def save_overload(self, *_: Any) -> None:
        _warn_of_no_cache()


def _cached(kernel: Any) -> Kernel:
    try:
        kernel._cache = _Cache(kernel.py_func)
    except RuntimeError:  # Numba finds no folder to write to
        kernel._cache = _NoCache()
    return kernel


def threaded(kernel: Kernel) -> Kernel:
    """Compiles a kernel whose `prange` loops are threaded. They never reduce, so the thread count changes no bit.

    Numba reuses a cached compilation while the kernel's own file is unchanged, whatever has happened to
    the code that it inlines. It names the cache after the kernel, so the name carries that code's hash.
    """
    kernel.__qualname__ += "_" + _sha256_with_imports(kernel.__module__)[:12]
    return _cached(numba.njit(error_model="numpy", parallel=dict.fromkeys(_AUTOMATIC_THREADING, False))(kernel))


def untraced(operation: Callable[P, R]) -> Callable[P, R]:
    """Hides an operation from `torch.compile`, which cannot follow a call into Numba.

    torch's own decorator would import the compiler for everyone.
    """

    @wraps(operation)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (torch.compiler.disable(operation) if torch.compiler.is_compiling() else operation)(*args, **kwargs)

    return call


def flat(argument: Any) -> Any:
    """Returns a tensor as a kernel takes it. Numba has no 16-bit floats, so FP16 is int16, and BF16 is uint16."""
    if not isinstance(argument, Tensor):
        return argument
    tensor = argument.detach() if argument.requires_grad else argument
    if tensor.dtype in _WORDS:
        tensor = tensor.view(_WORDS[tensor.dtype])
    return tensor.numpy().reshape(-1, copy=False)


def cpu_features() -> str:
    """Returns the processor's features that Numba compiles for."""
    chosen = numba.config.CPU_FEATURES
    return llvm.get_host_cpu_features().flatten() if chosen is None else chosen


@cache
def require_fp16_instructions() -> None:
    """Refuses an old or generically emulated x86, for which LLVM would abort the process."""
    if llvm.get_process_triple().startswith("x86") and "+f16c" not in cpu_features():
        raise InputError("the CPU kernels need F16C instructions, which this processor (or NUMBA_CPU_NAME) lacks")


@dataclass
class _Fork:
    """OpenMP's threads do not survive a fork: torch would wait for them for ever, and Numba would end the process.

    So the child of a process that has computed runs on one thread, and with kernels that are compiled without threads.
    """

    torch_has_run: bool = False
    numba_has_run: bool = False
    unthreaded: bool = False

    def in_child(self) -> None:
        self.unthreaded = self.numba_has_run
        if self.torch_has_run or self.numba_has_run:
            torch.set_num_threads(1)


FORK = _Fork()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=FORK.in_child)


@cache
def _unthreaded(kernel: Any) -> Kernel:
    """Returns the same kernel with each `prange` as a plain loop. It has its own name, and so its own cache."""
    function = kernel.py_func
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    twin.__qualname__ = f"{function.__qualname__}_unthreaded"
    return _cached(numba.njit(error_model="numpy")(twin))


@contextmanager
def launching() -> Iterator[Callable[[Kernel], Kernel]]:
    """Sets the threads up once for many calls. It yields what readies a kernel for a call on `flat` arguments."""
    require_fp16_instructions()
    if FORK.unthreaded:
        yield _unthreaded
        return
    FORK.numba_has_run = True
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    yield lambda kernel: kernel
    if torch.get_num_threads() != threads:  # starting Numba's pool resets OpenMP's shared setting
        torch.set_num_threads(threads)


def launch(kernel: Kernel, *arguments: Any) -> None:
    """Run `kernel`. Tensors must be contiguous and arrive as flat arrays over the same memory."""
    with launching() as ready:
        ready(kernel)(*map(flat, arguments))
