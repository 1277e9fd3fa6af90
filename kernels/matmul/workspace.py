"""Allocates the results and the temporary buffers of a plan, with little host time."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tritonkit.kernels.matmul.config import ceil_div

_SCRATCH_ALIGNMENT = 512  # Bytes, as in torch's allocator.


def make_allocator(shape: tuple[int, ...], dtype: torch.dtype, is_cuda: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a function that allocates a contiguous tensor on the device of its argument.

    On a GPU it uses Inductor's allocation function, which takes a third of the time.
    """
    if not is_cuda:
        return lambda reference: reference.new_empty(shape, dtype=dtype)
    guards: Any = torch._C._dynamo.guards
    allocate, strides = guards._empty_strided_cuda, torch.empty(shape, device="meta").stride()
    return lambda _: allocate(shape, strides, dtype)


class Workspace:
    """The layout of temporary buffers in one allocation. Each of `buffers` is an element count and a dtype."""

    def __init__(self, buffers: Sequence[tuple[int, torch.dtype]], is_cuda: bool) -> None:
        self._buffers = buffers
        sizes = (ceil_div(count * dtype.itemsize, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT for count, dtype in buffers)
        *self.offsets, self.byte_count = itertools.accumulate(sizes, initial=0)
        self.allocate = make_allocator((self.byte_count,), torch.uint8, is_cuda)

    def allocate_separately(self, reference: torch.Tensor) -> list[torch.Tensor]:
        """Return a tensor for each buffer, so that a tool can check each access against the bounds of its own."""
        return [reference.new_empty(count, dtype=dtype) for count, dtype in self._buffers]
