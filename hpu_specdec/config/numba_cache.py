"""Using Numba's cache so that it only ever saves time.

By itself it watches no file but a function's own, and it raises where it cannot read or write.
"""

import ast
import hashlib
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from hpu_specdec import logger

_reported: set[type] = set()


def compile_with_cache(jit: Callable[..., Any], signature: Any, **options: Any) -> Callable:
    """Make a decorator like `jit(signature, cache=True, **options)`, which compiles at once."""

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            # Numba names a function's files in the cache after this.
            function.__qualname__ += f"-{_digest(function.__module__)}"
            return jit(signature, cache=True, **options)(function)
        except Exception as error:  # A damaged file may raise anything as it is unpickled.
            compiled = jit(signature, **options)(function)  # This raises any fault of our own.
            if type(error) not in _reported:
                _reported.add(type(error))
                logger.warning(
                    "hpu-specdec compiles its loops at every start, since Numba cannot use its "
                    "cache (%r). To save that time, name an empty folder in NUMBA_CACHE_DIR.",
                    error,
                )
            return compiled

    return decorate


def _digest(module: str) -> str:
    """Hash a module's source, with all that it imports from its package, directly or not."""
    package = module.partition(".")[0]
    root, paths = Path(sys.modules[package].__path__[0]), [Path(str(sys.modules[module].__file__))]
    for path in paths:
        paths += sorted(_imports(root, path.read_bytes()) - set(paths))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


@cache
def _imports(root: Path, source: bytes) -> set[Path]:
    """Find the files under `root` that a module's global names come from."""
    names = [
        root.parent.joinpath(*getattr(node, "module", "").split("."), *alias.name.split("."))
        for node in ast.parse(source).body
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]
    return {_file_of(name) for name in names if name.is_relative_to(root)}


def _file_of(name: Path) -> Path:
    """An imported name is that of a module, or of something in one."""
    files = name.with_suffix(".py"), name / "__init__.py"
    return next(filter(Path.is_file, files), None) or _file_of(name.parent)
