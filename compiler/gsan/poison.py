"""Poisoning of new tensors, to detect reads of uninitialized memory.

A new tensor is filled with `PATTERN`. Any write overwrites the pattern, so writers need no instrumentation.
"""

import ctypes
import functools
import mmap
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from tritonkit.compiler.runtime.cuda_driver import fill_words
from tritonkit.compiler.runtime.tensor_extents import Extent

PATTERN = 0x80A58035
"""Tiny and finite in every float format, so a kernel that multiplies poisoned data by zero still gets zero."""
TINY_MAGNITUDE_BITS = 0x400
"""A 16-bit float is *tiny* if its nonzero magnitude has smaller bits, as both halves of the pattern do. Valid data
matches 16 bits by chance, so single elements count as poisoned only if they outnumber the other tiny ones."""
MAP_NORESERVE = 0x4000

_SIGNED_PATTERN = PATTERN - (1 << 32)
_MAX_COMMITTED_BYTES = 1 << 30  # A larger CPU tensor may rely on its untouched pages staying uncommitted.
_CHUNK_BYTES = 16 << 20  # The size of the pattern file, which is mapped repeatedly over such a tensor.
_SEARCH_WORDS = 1 << 22  # Words per comparison, which bounds the temporary memory.
_MAP_FIXED = 0x10


class PoisonedElements(NamedTuple):
    element_count: int
    first_address: int


def get_check_width(itemsize: int) -> int:
    """Return the size in bytes of the aligned word that must match the pattern for an element to count as poisoned.

    Elements of 1 or 2 bytes use 8 bytes, because valid data matches a shorter word by chance.
    """
    return 4 if itemsize >= 4 else 8


def _view_as_words(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.int32, device=storage.device).set_(storage, 0, (storage.nbytes() // 4,), (1,))


@functools.cache
def _open_pattern_file() -> int:
    """Return the file descriptor of an in-memory file that holds `_CHUNK_BYTES` of the pattern."""
    file_descriptor: int = ctypes.CDLL(None).memfd_create(b"tritonkit", 0)  # Some builds of Python lack the function.
    os.write(file_descriptor, PATTERN.to_bytes(4, "little") * (_CHUNK_BYTES // 4))
    return file_descriptor


def _map_pattern(byte_count: int) -> torch.UntypedStorage:
    """Return a storage whose pages are copy-on-write mappings of the pattern file."""
    pages = mmap.mmap(-1, byte_count, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    map_pages = ctypes.CDLL(None, use_errno=True).mmap
    map_pages.restype, map_pages.argtypes = ctypes.c_size_t, [ctypes.c_size_t] * 6
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED | MAP_NORESERVE
    for offset in range(0, byte_count, _CHUNK_BYTES):
        address, length = storage.data_ptr() + offset, min(_CHUNK_BYTES, byte_count - offset)
        if map_pages(address, length, protection, flags, _open_pattern_file(), 0) != address:
            raise OSError(ctypes.get_errno(), f"cannot map {byte_count:,} bytes for a new tensor")
    return storage


def fill_tensor(tensor: torch.Tensor) -> None:
    """Poison the storage of `tensor`. A GPU fill uses the driver, since a library may override torch's `fill_`."""
    storage = tensor.untyped_storage()
    word_count, tail_bytes = divmod(storage.nbytes(), 4)
    if tensor.is_cuda:
        fill_words(storage.data_ptr(), PATTERN, word_count, tensor.get_device())
        if tail_bytes >= 2:
            fill_words(storage.data_ptr() + 4 * word_count, PATTERN & 0xFFFF, 1, tensor.get_device(), word_bits=16)
    elif storage.nbytes() > _MAX_COMMITTED_BYTES and not tensor.is_pinned():
        tensor.set_(_map_pattern(storage.nbytes()), 0, tensor.shape, tensor.stride())
    else:
        _view_as_words(storage).fill_(_SIGNED_PATTERN)
        if tail_bytes >= 2:
            ctypes.c_uint16.from_address(storage.data_ptr() + 4 * word_count).value = PATTERN & 0xFFFF


def _iterate_matches(storage: torch.UntypedStorage, start: int, end: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the byte offset of each chunk between the offsets `start` and `end`, and which of its words match."""
    words = _view_as_words(storage)[: end // 4]
    for index in range(start // 4, len(words), _SEARCH_WORDS):
        yield 4 * index, words[index : index + _SEARCH_WORDS].cpu().numpy() == _SIGNED_PATTERN


def contains_pattern(storage: torch.UntypedStorage) -> bool:
    """Return whether any word of `storage` is poisoned. This reads it on the host."""
    return any(matches.any() for _, matches in _iterate_matches(storage, 0, storage.nbytes()))


def find_poisoned_elements(storage: torch.UntypedStorage, view: Extent) -> PoisonedElements | None:
    """Return the poisoned elements of `view`, if it has any. This reads `storage` on the host."""
    word_bytes, count, first_address = get_check_width(view.itemsize), 0, view.end
    start, end = view.start - view.storage_start, view.end - view.storage_start
    for offset, matches in _iterate_matches(storage, start & -word_bytes, (end + word_bytes - 1) & -word_bytes):
        if word_bytes == 8:
            matches = matches[:-1:2] & matches[1::2]
        words = view.storage_start + offset + word_bytes * np.flatnonzero(matches)
        addresses = np.add.outer(words, np.arange(0, word_bytes, view.itemsize)).ravel()
        addresses = addresses[((addresses - view.start) % view.itemsize == 0) & view.contains(addresses, view.itemsize)]
        count, first_address = count + len(addresses), int(addresses.min(initial=first_address))
    return PoisonedElements(count, first_address) if count else None


def find_isolated_elements(storage: torch.UntypedStorage, view: Extent) -> PoisonedElements | None:
    """Return the 16-bit floats of `view` that hold their half of the pattern. This reads `storage` on the host."""
    first_index, count = (view.start - view.storage_start) // 2, (view.end - view.start) // 2
    span = torch.empty(0, dtype=torch.int16, device=storage.device).set_(storage, first_index, (count,), (1,))
    addresses = view.start + 2 * np.arange(count)
    is_in_view = view.contains(addresses, 2)
    bits, addresses = span.cpu().numpy().view(np.uint16)[is_in_view], addresses[is_in_view]
    matches = addresses[bits == PATTERN >> 8 * ((addresses - view.storage_start) & 2) & 0xFFFF]
    tiny_count = np.count_nonzero((bits & 0x7FFF > 0) & (bits & 0x7FFF < TINY_MAGNITUDE_BITS))
    return PoisonedElements(len(matches), int(matches[0])) if 2 * len(matches) > tiny_count else None
