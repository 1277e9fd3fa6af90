"""Keeps small results of a kernel's analyses in the disk cache, so that a later process need not run those analyses."""

import functools
import hashlib
import pickle
from collections.abc import Callable
from typing import Any, cast

from tritonkit.compiler.analysis.integer.guarded_cache import GeneralCache
from tritonkit.compiler.compat.caching import cache_per_kernel, load_or_compute_bytes
from tritonkit.compiler.gsan.kernel_info import KernelInfo


@cache_per_kernel
def _compute_kernel_digest(kernel_info: KernelInfo) -> str:
    compiled, positions = kernel_info.kernel.compiled, sorted(kernel_info.raw_pointer_positions)
    return hashlib.sha256(f"{compiled.hash} {positions} {compiled.asm['ttgir']}".encode()).hexdigest()


def create_general_cache[Result](
    kernel_info: KernelInfo, key: tuple[object, ...], is_storable: Callable[[Result], bool] = lambda _: True
) -> GeneralCache[Result]:
    """Return the cache of one function of a kernel's launches. The `repr` of `key` must identify the function."""
    return GeneralCache(f"{_compute_kernel_digest(kernel_info)} {key}", is_storable)


def store_per_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `cache_per_kernel` for a function of a `KernelInfo`, but also store each result on disk.

    The result must refer to no IR, and the `repr` of the other arguments must identify them.
    """

    @functools.wraps(function)
    def load_result(kernel_info: KernelInfo, *args: Any) -> Any:
        if kernel_info.module is not kernel_info.kernel.module:  # A copy may have been edited.
            return function(kernel_info, *args)
        key = f"{_compute_kernel_digest(kernel_info)} {function.__module__}.{function.__qualname__} {args}"
        return pickle.loads(
            load_or_compute_bytes("gsan_analysis.pickle", key, lambda: pickle.dumps(function(kernel_info, *args)))
        )

    return cast(Function, cache_per_kernel(load_result))
