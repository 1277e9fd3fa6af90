"""Asynchronous searches of GPU memory for the poison pattern.

A *gate* is a device word that enables the poison probes of one kernel. A search enqueued before the launch opens it, so
the host never waits to learn whether a tensor is fully written. A gate stays open, and kernels may share one: an open
gate costs time, but changes no finding.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import triton
import triton.language as tl
from triton.compiler.compiler import ASTSource

from tritonkit.compiler.compat.kernel import Kernel, Launch
from tritonkit.compiler.gsan.gpu.device import Device
from tritonkit.compiler.gsan.poison import PATTERN, TINY_MAGNITUDE_BITS, PoisonedElements, get_check_width
from tritonkit.compiler.runtime.native_launcher import NO_HOOKS
from tritonkit.compiler.runtime.tensor_extents import Extent

_GATE_COUNT = 4096
_RESULT_COUNT = 4096  # A search has completed when its slot is reused, because the driver's queue is shorter than this.
_SLOT_BYTES = 16  # The count of poisoned words, and the distance from the first of them to the end of the storage.
_BLOCK_WORDS = 2048
_MAX_RANK = 4
_TINY_COUNT_SHIFT = tl.constexpr(40)
_TINY_MAGNITUDE_BITS = tl.constexpr(TINY_MAGNITUDE_BITS)


@triton.jit  # type: ignore[untyped-decorator]
def search_poison(  # type: ignore[no-untyped-def]
    start, end, slot, flag, word_count, stride0, size0, stride1, size1, stride2, size2, stride3,
    WORD: tl.constexpr, PATTERN: tl.constexpr, IS_STRIDED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Test `word_count` words, at byte strides from the address `start`. `end` is the end of their storage."""
    indices = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    offsets = indices * stride0
    if IS_STRIDED:
        rows = indices // size0
        planes = rows // size1
        offsets = indices % size0 * stride0 + rows % size1 * stride1
        offsets += planes % size2 * stride2 + planes // size2 * stride3
    word_bytes: tl.constexpr = WORD.primitive_bitwidth // 8
    addresses = (start + offsets) & -word_bytes
    mask = (indices < word_count) & (addresses + word_bytes <= end)
    words = tl.load(addresses.to(tl.pointer_type(WORD)), mask, other=0)
    if word_bytes == 2:  # The count's high bits count the other tiny elements.
        is_poisoned = words == tl.where(addresses & 2 == 0, PATTERN & 0xFFFF, PATTERN >> 16)
        is_tiny = (words & 0x7FFF > 0) & (words & 0x7FFF < _TINY_MAGNITUDE_BITS)
        poisoned_count = tl.sum(tl.where(is_poisoned, 1, is_tiny.to(tl.int64) << _TINY_COUNT_SHIFT))
    else:
        is_poisoned = words == PATTERN
        poisoned_count = tl.sum(is_poisoned.to(tl.int32))
    if poisoned_count > 0:
        result = slot.to(tl.pointer_type(tl.int64))
        tl.atomic_add(result, poisoned_count.to(tl.int64), sem="relaxed")
        tl.atomic_max(result + 1, tl.max(tl.where(is_poisoned, end - addresses, 0)), sem="relaxed")
        tl.store(flag.to(tl.pointer_type(tl.int8)), 1)


def compile_address_kernel(function: Any, constants: dict[str, Any]) -> Kernel:
    """Compile and load `function`, whose parameters other than `constants` are 64-bit integers."""
    signature = {name: "constexpr" if name in constants else "i64" for name in function.arg_names}
    compiled = triton.compile(ASTSource(function, signature, constants))
    compiled._init_handles()
    return Kernel(compiled)


def _compile_search(word_bytes: int, is_strided: bool) -> Kernel:
    word_type, pattern = getattr(tl, f"uint{8 * word_bytes}"), PATTERN << 32 | PATTERN if word_bytes == 8 else PATTERN
    constants = {"WORD": word_type, "PATTERN": pattern, "IS_STRIDED": is_strided, "BLOCK": _BLOCK_WORDS}
    return compile_address_kernel(search_poison, constants)


def _list_word_dimensions(view: Extent, word_bytes: int) -> tuple[list[tuple[int, int]], int]:
    """Return the (byte stride, size) of each dimension of the words of `view`, and the elements per word.

    The innermost dimension comes first. Broadcast dimensions are dropped, and adjacent ones are merged.
    """
    dimensions: list[tuple[int, int]] = []
    for stride, size in sorted(zip((stride * view.itemsize for stride in view.strides), view.shape, strict=True)):
        if dimensions and size > 1 and stride == math.prod(dimensions[-1]):
            dimensions[-1] = dimensions[-1][0], dimensions[-1][1] * size
        elif stride and size > 1:
            dimensions.append((stride, size))
    if not dimensions or dimensions[0][0] != view.itemsize or view.itemsize >= word_bytes:
        return dimensions or [(0, 1)], 1
    elements_per_word = word_bytes // view.itemsize
    return [(word_bytes, -(-dimensions[0][1] // elements_per_word)), *dimensions[1:]], elements_per_word


class PoisonSearcher:
    """Enqueues searches on one device. Not thread-safe."""

    def __init__(self, device: Device, *, is_captured: bool = False) -> None:
        """With `is_captured`, the searches belong to one CUDA graph, and so are pending again after each replay."""
        self._is_captured = is_captured
        self._device, self._get_kernel = device, functools.cache(_compile_search)
        self._slots = device.allocate_words(2 * (_RESULT_COUNT + _GATE_COUNT), is_zeroed=True).view(-1, 2)
        self._pinned = device.allocate_host_bytes(len(self._slots))  # One flag for each slot, set if it is not zero.
        device.synchronize_stream()
        self._flags = self._pinned.numpy()
        self._slots_address, self._flags_address = self._slots.data_ptr(), self._pinned.data_ptr()
        self._slot_indices = itertools.cycle(range(_RESULT_COUNT))
        self._pending_searches: dict[int, tuple[Extent, int, Callable[[PoisonedElements], None]]] = {}

    def _get_gate_index(self, kernel: Kernel) -> int:
        return _RESULT_COUNT + hash(kernel.compiled.hash) % _GATE_COUNT

    def get_gate_address(self, kernel: Kernel) -> int:
        return self._slots_address + _SLOT_BYTES * self._get_gate_index(kernel)

    def _enqueue(self, stream: int, slot_index: int, word_bytes: int, start: int, end: int, *geometry: int) -> None:
        """Launch `search_poison`. `geometry` has its arguments from `word_count` to `stride3`."""
        slot, flag = self._slots_address + _SLOT_BYTES * slot_index, self._flags_address + slot_index
        kernel, grid = self._get_kernel(word_bytes, geometry[0] > geometry[2]), (-(-geometry[0] // _BLOCK_WORDS), 1, 1)
        launch = Launch(kernel, grid, stream, NO_HOOKS, (start, end, slot, flag, *geometry, None, None, None, None))
        launch.values = launch.args
        self._device.run_original(launch)

    def open_gate_if_poisoned(self, kernel: Kernel, stream: int, start: int, byte_count: int) -> None:
        """Enqueue a search of `byte_count` bytes at `start` that opens the gate of `kernel`."""
        if not self._flags[gate_index := self._get_gate_index(kernel)] and (word_count := byte_count // 4):
            geometry = word_count, 4, word_count, 0, 1, 0, 1, 0
            self._enqueue(stream, gate_index, 4, start, start + byte_count, *geometry)

    def search_view(
        self, view: Extent, stream: int, on_found: Callable[[PoisonedElements], None], tests_elements: bool = False
    ) -> None:
        """Enqueue a search of `view`. If it has poisoned elements, a later `flush` passes them to `on_found`.

        With `tests_elements`, it is the search of `poison.find_isolated_elements`.
        """
        if self._flags[slot_index := next(self._slot_indices)]:
            self.flush()
        word_bytes = view.itemsize if tests_elements else get_check_width(view.itemsize)
        dimensions, elements_per_word = _list_word_dimensions(view, word_bytes)
        self._pending_searches[slot_index] = view, elements_per_word, on_found
        inner = (dimensions + [(0, 1)] * _MAX_RANK)[:_MAX_RANK]
        geometry = math.prod(size for _, size in inner), *inner[0], *inner[1], *inner[2], inner[3][0]
        for offset in _iterate_offsets(dimensions[_MAX_RANK:]):
            self._enqueue(stream, slot_index, word_bytes, view.start + offset, view.storage_end, *geometry)

    def flush(self) -> None:
        """Wait for the pending searches, and report those that found the pattern."""
        searches, self._pending_searches = self._pending_searches, self._pending_searches if self._is_captured else {}
        if not searches:
            return
        with contextlib.suppress(RuntimeError):  # The checker reports the loss of the CUDA context.
            self._device.synchronize()
            if self._flags[:_RESULT_COUNT].any():
                results = self._slots[:_RESULT_COUNT].tolist()
                self._slots[:_RESULT_COUNT].zero_()
                self._device.synchronize_stream()
                for slot_index, (view, elements_per_word, on_found) in searches.items():
                    tiny_count, word_count = divmod(results[slot_index][0], 1 << _TINY_COUNT_SHIFT.value)
                    if word_count > tiny_count:
                        address = max(view.storage_end - results[slot_index][1], view.start)
                        on_found(PoisonedElements(word_count * elements_per_word, address))
        self._flags[:_RESULT_COUNT] = 0


def _iterate_offsets(dimensions: list[tuple[int, int]]) -> Iterator[int]:
    return map(sum, itertools.product(*(range(0, stride * size, stride) for stride, size in dimensions)))


get_poison_searcher = functools.cache(PoisonSearcher)
"""Return the same searcher for a device on every call, because loaded variants hold the addresses of its gates."""
