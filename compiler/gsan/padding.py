"""Detects private padding: padding that no other live tensor can access, so that a store to it is harmless.

A view has *padding* if one of its strides exceeds the span of the inner dimensions. All bytes of its storage that are
not its elements then count as padding. The tail of a contiguous slice does not: a missing mask overwrites exactly that.
"""

import functools
import gc
import itertools
import sys
from collections.abc import Hashable, Iterator

import torch

from tritonkit.compiler.runtime.tensor_extents import Extent, get_tensor_extent

_GC_GENERATIONS = range(3)
_TENSOR_TYPES = frozenset([torch.Tensor, torch.nn.Parameter])


def has_padding(extent: Extent) -> bool:
    span = 1
    for stride, size in sorted(zip(extent.strides, extent.shape, strict=True)):
        if stride > span:
            return extent.storage_end - extent.storage_start > extent.lattice.run_length
        span += stride * (size - 1)
    return False


def _count_references(view: torch.Tensor) -> tuple[int, int]:
    """Return the Python reference count of the base of `view`, and the use count of its storage."""
    return sys.getrefcount(view._base), torch._C._storage_Use_Count(view.untyped_storage()._cdata)


@functools.cache
def _count_baseline_references() -> tuple[int, int]:
    """Return the counts for the only view of a base. They differ between releases of Python and torch."""
    with torch.inference_mode(False):
        return _count_references(torch.empty(2, device="cpu")[:1])


def _list_tensors(generation: int) -> list[torch.Tensor]:
    """Return the tensors in garbage collector `generation`.

    Other objects are referenced only briefly, because a tuple under construction must have a single reference.
    """
    objects = gc.get_objects(generation)
    return list(itertools.compress(objects, map(_TENSOR_TYPES.__contains__, map(type, objects))))


def _find_siblings(view: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the other tensors on the storage of `view`, except its base. Younger generations are searched first."""
    storage, base, visited_ids = view.untyped_storage(), view._base, {id(view)}
    for generation in _GC_GENERATIONS:
        for tensor in _list_tensors(generation):
            is_new = tensor is not base and id(tensor) not in visited_ids
            if is_new and torch._C._has_storage(tensor) and tensor.untyped_storage() is storage:
                visited_ids.add(id(tensor))
                yield tensor


def is_padding_private(view: torch.Tensor, argument_key: Hashable, shared_cache: set[Hashable]) -> bool:
    """Return whether no other live tensor can access the padding of `view`.

    `argument_key` identifies the kernel argument. `shared_cache` records the searches that found the padding shared.
    """
    base_references, owner_count = _count_references(view)
    baseline_references, baseline_owner_count = _count_baseline_references()
    has_base = view._base is not None
    if has_base and base_references > baseline_references:
        return False
    sibling_count, extent = owner_count - baseline_owner_count + (not has_base), get_tensor_extent(view)
    if (argument_key, sibling_count) in shared_cache:
        return False
    siblings = map(get_tensor_extent, _find_siblings(view))
    for _ in range(sibling_count):
        sibling = next(siblings, None)  # None if only C++ code references the sibling.
        if not sibling or not extent.lattice.contains_view(sibling.start - extent.start, *sibling[4:]):
            shared_cache.add((argument_key, sibling_count))
            return False
    return True
