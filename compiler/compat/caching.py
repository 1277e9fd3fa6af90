"""The two caches of derived data: one in memory for each kernel, and one in Triton's disk cache."""

import functools
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from triton.runtime.cache import get_cache_manager

_MAX_RESULTS_PER_KERNEL = 1024  # For each function.


def cache_per_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Memoize `function` in its first argument, which is a kernel or an analysis of one.

    The results are freed with that object, so the limit on retained kernels in `runtime/hooks/launch.py` bounds them.
    """
    attribute = f"_cached {function.__module__}.{function.__qualname__}"

    @functools.wraps(function, updated=())
    def get_result(owner: object, /, *args: Any, **kwargs: Any) -> Any:
        if (cached := owner.__dict__.get(attribute)) is None:
            cached = functools.lru_cache(_MAX_RESULTS_PER_KERNEL)(functools.partial(function, owner))
            cached = owner.__dict__.setdefault(attribute, cached)
        return cached(*args, **kwargs)

    return cast(Function, get_result)


@functools.cache
def compute_source_digest(directory: Path = Path(__file__).parent.parent) -> str:
    """Return a hash of the source in `directory`, for the key of a `DiskCacheEntry` that this code computes."""
    digest = hashlib.sha256()
    for path in sorted(directory.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


class DiskCacheEntry:
    """A file in Triton's disk cache. `key` is hashed with `file_name`, so it never collides with a kernel's entry."""

    def __init__(self, file_name: str, key: str) -> None:
        self._file_name = file_name
        self._manager = get_cache_manager(hashlib.sha256(f"{file_name} {key}".encode()).hexdigest())

    def exists(self) -> bool:
        return bool(self._manager.get_file(self._file_name))

    def read(self) -> bytes | None:
        return Path(path).read_bytes() if (path := self._manager.get_file(self._file_name)) else None

    def write(self, content: bytes) -> None:
        """Replace the file atomically."""
        self._manager.put(content, self._file_name, binary=True)

    def get_or_build(self, build: Callable[[], bytes]) -> bytes:
        path = self._manager.get_file(self._file_name) or self._manager.put(build(), self._file_name, binary=True)
        return Path(path).read_bytes()


def load_or_compute_bytes(file_name: str, key: str, compute: Callable[[], bytes]) -> bytes:
    """Return the result of `compute`, from the disk cache if this version of tritonkit has stored it.

    If the cache is read-only or full, nothing is stored.
    """
    compute_once = functools.cache(compute)
    try:
        return DiskCacheEntry(file_name, f"{compute_source_digest()} {key}").get_or_build(compute_once)
    except OSError:
        return compute_once()


def load_or_compute(file_name: str, key: str, compute: Callable[[], Any]) -> Any:
    """Like `load_or_compute_bytes`, for a result that JSON can represent. It is returned as JSON would."""
    return json.loads(load_or_compute_bytes(file_name, key, lambda: json.dumps(compute()).encode()))
