"""The live device allocations, against which a pointer loaded from memory is checked."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tritonkit.compiler.compat.arguments import get_argument_address, get_base_tensor
from tritonkit.compiler.runtime.cuda_driver import load_driver_library
from tritonkit.compiler.runtime.tensor_extents import EMPTY_ADDRESS

_RANGE_START, _RANGE_SIZE = 11, 12  # CU_POINTER_ATTRIBUTE_RANGE_START_ADDR and _SIZE.
_MIN_ADDRESS = 1 << 32
_MAX_POINTER_TABLE_LENGTH = 1 << 16


def _query_allocation_range(address: int) -> tuple[int, int] | None:
    """Return the start and end of the allocation that contains `address`, or None if the driver knows of none."""
    start, size = ctypes.c_uint64(), ctypes.c_uint64()
    for result, attribute in ((start, _RANGE_START), (size, _RANGE_SIZE)):
        if load_driver_library().cuPointerGetAttribute(ctypes.byref(result), attribute, ctypes.c_uint64(address)):
            return None
    return start.value, start.value + size.value


def _iter_candidate_addresses(arguments: Sequence[Any]) -> Iterator[int]:
    """Yield every value in `arguments`, or in a small 64-bit integer tensor among them, that may be an address."""
    for argument in arguments:
        tensor = get_base_tensor(argument)
        if tensor is None and (isinstance(argument, int) or hasattr(argument, "data_ptr")):
            yield get_argument_address(argument)
        elif tensor is not None:
            yield tensor.data_ptr()
            if tensor.dtype in (torch.int64, torch.uint64) and tensor.numel() <= _MAX_POINTER_TABLE_LENGTH:
                yield from tensor.cpu().flatten().tolist()


def list_live_allocations(arguments: Sequence[Any]) -> NDArray[np.int64]:
    """Return the live allocations as sorted rows of start and end address.

    Torch enumerates its own allocations. The driver cannot enumerate the rest (pinned memory, other libraries'), so it
    is queried for each candidate address in `arguments`.
    """
    segments = torch.cuda.memory_snapshot() if torch.cuda.get_allocator_backend() == "native" else []
    ranges = {(EMPTY_ADDRESS, EMPTY_ADDRESS)}
    for segment in segments:
        blocks = (block for block in segment["blocks"] if block["state"] == "active_allocated")
        ranges.update((block["address"], block["address"] + block["requested_size"]) for block in blocks)
    addresses = np.array(
        [address for address in set(_iter_candidate_addresses(arguments)) if _MIN_ADDRESS <= address < 1 << 57],
        np.int64,
    )
    for segment in segments:
        addresses = addresses[
            (addresses < segment["address"]) | (addresses >= segment["address"] + segment["total_size"])
        ]
    ranges.update(filter(None, map(_query_allocation_range, addresses.tolist())))
    return np.array(sorted(ranges), np.int64)
