"""Numba decorators. Compiled functions release the GIL and divide by zero as NumPy does.

With NUMBA_DISABLE_JIT=1 they run in the interpreter and must give the same results. So keep a
divisor that may be 0 as np.float64, since a Python float raises. `square` keeps the same bits.
"""

import ast
import zlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.extending import register_jitable

_SOURCE_ROOT = Path(__file__).parents[1]


def compile_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that may allocate arrays."""
    return _compile_with_numba(function)


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that allocates nothing, and so needs no reference counting."""
    return _compile_with_numba(function, _nrt=False)


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a kernel that is inlined into each of its callers."""
    return _compile_with_numba(function, _nrt=False, forceinline=True)


def register_formula[Function: Callable[..., Any]](function: Function) -> Function:
    """Let kernels call `function` on scalars. Python callers run it uncompiled, also on arrays."""
    return cast(Function, register_jitable(error_model="numpy", forceinline=True)(function))


def _compile_with_numba[Function: Callable[..., Any]](
    function: Function, **options: bool
) -> Function:
    if numba.config.DISABLE_JIT:  # compiled code overflows and divides by zero without warnings
        return np.errstate(all="ignore")(function)
    function.__qualname__ += f"_{compute_source_checksum(Path(function.__code__.co_filename)):08x}"
    jit = partial(numba.njit, nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)
    try:
        return cast(Function, jit(cache=True)(function))
    except RuntimeError:  # no cache directory is writable, so every process compiles
        return cast(Function, jit()(function))


@cache
def compute_source_checksum(file: Path, source_root: Path = _SOURCE_ROOT) -> int:
    """Return a checksum of `file` and of its transitive imports under `source_root`.

    Numba's cache checks only a function's own file. It misses edits to inlined callees and
    constants, and the NUMBA_BOUNDSCHECK setting, so the checksum is added to the cached name.
    """
    files, pending = {file}, [file]
    while pending:
        new_files = set(_find_imported_files(pending.pop(), source_root)) - files
        files |= new_files
        pending += new_files
    return zlib.crc32(b"".join(map(Path.read_bytes, sorted(files))), numba.config.BOUNDSCHECK or 0)


@cache
def _find_imported_files(file: Path, source_root: Path) -> list[Path]:
    names = _iter_imported_names(ast.parse(file.read_bytes()))
    paths = (source_root.joinpath(*name.split(".")).with_suffix(".py") for name in names)
    return list(filter(Path.is_file, paths))


def _iter_imported_names(module: ast.Module) -> Iterator[str]:
    """For `from a import b`, yield both `a` and `a.b`, since either may be a module."""
    for statement in module.body:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and statement.module:
            yield statement.module
            yield from (f"{statement.module}.{alias.name}" for alias in statement.names)


@compile_inline
def square(x: float) -> float:
    """Return x · x. Numba compiles `x ** 2` to that; the interpreter's pow may round otherwise."""
    return x * x
