"""Snapshots of a launch's outputs, and their comparison up to rounding."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from tritonkit.compiler.analysis.memory_accesses import AccessKind
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.gsan.kernel_info import KernelInfo
from tritonkit.compiler.ir.types import Kind, Type
from tritonkit.compiler.runtime.tensor_extents import Extent

_CHUNK_ELEMENTS = 1 << 24  # Decoded at once, which bounds the temporary memory.
_FLOAT_DTYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f8E4M3FN": torch.float8_e4m3fn,
    "f8E4M3FNUZ": torch.float8_e4m3fnuz,
    "f8E5M2": torch.float8_e5m2,
    "f8E5M2FNUZ": torch.float8_e5m2fnuz,
}
_ROUNDING_OP = re.compile(r"arith\.(add|sub|mul|div|trunc)f|math\.|tt\.fp_to_fp")
_MATRIX_OP = re.compile(r"dot|mma")
_TF32_EPSILON = 2.0**-10
_CANCELLATION_ERROR = 2.0**-15  # Relative to the largest input: the error of a long fp32 sum whose terms cancel.
_MAX_FLIPPED_FRACTION = 0.01  # Of the integers that are computed from floats, as in an argmax or a quantization.
_MIN_REPEATED_FRACTION = 0.01  # Of the first run's change. The order of atomics changes far less than this.


def view_elements(storage: torch.UntypedStorage, extent: Extent) -> torch.Tensor:
    """Return the span of `extent` as integers of its element size, with a version counter of its own."""
    dtype, offset = getattr(torch, f"int{8 * extent.itemsize}"), extent.start - extent.storage_start
    size = (extent.end - extent.start) // extent.itemsize
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset // extent.itemsize, (size,), (1,))


class Snapshot:
    """The initial contents of an output. Samples are flat tensors of integers that hold the elements' bits."""

    def __init__(self, storage: torch.UntypedStorage, extent: Extent) -> None:
        self._extent, self._span = extent, view_elements(storage, extent)
        self._initial_span = self._span.clone()

    def _sample(self, span: torch.Tensor) -> torch.Tensor:
        return span.as_strided(self._extent.shape, self._extent.strides).reshape(-1)

    def sample_initial(self) -> torch.Tensor:
        return self._sample(self._initial_span)

    def sample_current(self) -> torch.Tensor:
        return self._sample(self._span).clone()

    def get_element_index(self, sample_index: int) -> list[int]:
        return list(map(int, np.unravel_index(sample_index, self._extent.shape)))

    def has_changed(self) -> bool:
        return not torch.equal(self._span, self._initial_span)

    def restore(self) -> None:
        self._span.copy_(self._initial_span)


def get_element_type(kernel_info: KernelInfo, position: int, extent: Extent) -> Type | None:
    """Return the type as which the kernel accesses the elements at `position`, unless it casts their pointer."""
    types = {site.access.element_type for site in kernel_info.sites if position in site.origins}
    return next((each for each in types if len(types) == 1 and each.itemsize == extent.itemsize), None)


def decode_values(bits: torch.Tensor, type: Type | None) -> torch.Tensor:
    """Return the numbers that `bits` encodes, as floats. Integers stay exact up to 2**53."""
    dtype = _FLOAT_DTYPES.get(str(type))
    return bits.view(dtype).to(torch.float64 if dtype is torch.float64 else torch.float32) if dtype else bits.double()


def _decode_chunks(type: Type | None, *samples: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    for chunks in zip(*(sample.split(_CHUNK_ELEMENTS) for sample in samples), strict=True):
        yield [decode_values(chunk, type) for chunk in chunks]


@cache_per_kernel
def _get_epsilon(kernel_info: KernelInfo) -> float:
    """Return the machine epsilon of the kernel's least precise arithmetic, or 0 if it has none that rounds."""
    epsilon = 0.0
    for op in kernel_info.module.top.walk():
        if _ROUNDING_OP.match(op.name) and (dtype := _FLOAT_DTYPES.get(op.result.type.element.text)):
            epsilon = max(epsilon, torch.finfo(dtype).eps)
        elif _MATRIX_OP.search(op.name) and any(each.type.element.kind is Kind.FLOAT for each in op.operands):
            epsilon = max(epsilon, _TF32_EPSILON)
    return epsilon


def has_atomics(kernel_info: KernelInfo, kind: Kind | None = None) -> bool:
    accesses = (site.access for site in kernel_info.sites)
    return any(each.kind is AccessKind.ATOMIC and kind in (None, each.element_type.kind) for each in accesses)


def is_changed_by_repetition(snapshot: Snapshot, first: torch.Tensor, type: Type | None, *, is_exact: bool) -> bool:
    """Return whether the current contents of `snapshot` differ from `first`, the result of a single run."""
    if torch.equal(second := snapshot.sample_current(), first) or is_exact:
        return not torch.equal(second, first)
    first_change, second_change = (
        sum(float((b - a).abs().nan_to_num(0, 0).sum()) for a, b in _decode_chunks(type, *pair))
        for pair in ((snapshot.sample_initial(), first), (first, second))
    )
    return second_change > _MIN_REPEATED_FRACTION * first_change


class Mismatch(NamedTuple):
    element_count: int
    first_index: list[int]
    values: tuple[float, float]  # Those at `first_index`.


def _find_float_differences(a: torch.Tensor, b: torch.Tensor, tolerance: float, floor: float) -> torch.Tensor:
    magnitudes = torch.maximum(a.abs(), b.abs()).nan_to_num(0, 0)
    limits = tolerance * (magnitudes + magnitudes.mean()) + floor
    return ~(((a - b).abs() <= limits) | (a == b) | (a.isnan() & b.isnan()))


def _are_partial_sums(a: torch.Tensor, b: torch.Tensor, initial: torch.Tensor, tolerance: float) -> bool:
    """Return whether `a` and `b` hold different numbers of terms with one total, as one sum for each program does."""
    is_written_by_both = (a != initial) & (b != initial)
    differences = (a - b).double()
    has_two_layouts = (is_written_by_both & (a != b)).any() and (~is_written_by_both & (a != b)).any()
    return bool(has_two_layouts and differences.sum().abs() <= 4 * tolerance * differences.norm())


def find_mismatch(
    snapshot: Snapshot,
    samples: tuple[torch.Tensor, torch.Tensor],
    type: Type,
    kernel_infos: Sequence[KernelInfo],
    get_input_magnitude: Callable[[], float],
) -> Mismatch | None:
    """Return where `samples`, from two configurations of one kernel, differ by more than rounding."""
    if torch.equal(*samples):
        return None
    epsilon, dtype = max(map(_get_epsilon, kernel_infos)), _FLOAT_DTYPES.get(type.text)
    tolerance = math.sqrt(max(epsilon, torch.finfo(dtype).eps)) / 2 if dtype else 0

    def find_differences(a: torch.Tensor, b: torch.Tensor, floor: float = 0) -> torch.Tensor:
        return _find_float_differences(a, b, tolerance, floor) if dtype else a != b

    if not any(find_differences(a, b).any() for a, b in _decode_chunks(type, *samples)):
        return None
    floor = _CANCELLATION_ERROR * get_input_magnitude() if dtype else 0
    is_different = torch.cat([find_differences(a, b, floor) for a, b in _decode_chunks(type, *samples)])
    count = int(is_different.count_nonzero())
    if not count or (not dtype and epsilon and count <= _MAX_FLIPPED_FRACTION * len(is_different)):
        return None
    a, b = (decode_values(sample, type) for sample in samples)
    if _are_partial_sums(a, b, decode_values(snapshot.sample_initial(), type), tolerance):
        return None
    # An integer atomic can hand out output slots, in the order in which programs happen to run.
    if has_atomics(kernel_infos[0], Kind.INT) and not find_differences(a.sort()[0], b.sort()[0], floor).any():
        return None
    index = int(is_different.byte().argmax())
    return Mismatch(count, snapshot.get_element_index(index), (float(a[index]), float(b[index])))
