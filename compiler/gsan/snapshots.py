"""Snapshots: records of the values of one faulty tensor element, in the format that both backends share.

A *snapshot* holds up to `MAX_WORDS` 32-bit words of operand values. A program keeps the first one for each test and
cause in a table in device memory, which the host never reads. A test that is reported copies one snapshot into the
report buffer: its own, or that of an earlier test of the same program which explains it.

A snapshot has *links*: the mask of the tests whose values flow directly into its NaN operands or, if it has none, into
its infinite ones. The search for an explanation follows links, first those of NaNs and then those of infinities, so it
stops at a test that absorbed a value. Of the snapshots that it reaches, it selects the one with the lowest *rank*.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tritonkit.compiler.executor.values import to_bits, to_dtype, to_scalar
from tritonkit.compiler.gsan.shadow import cells
from tritonkit.compiler.gsan.shadow.bit_field import BitField
from tritonkit.compiler.gsan.violations import Violation
from tritonkit.compiler.ir.types import Type

MAX_WORDS = 8
MAX_UPSTREAM_TESTS = 64  # Per kernel. A set of them is a 64-bit mask.
OWN_TEST = MAX_UPSTREAM_TESTS  # In `Snapshot.test_index`, the test that was reported.
TABLE_SLOT_BITS, SLOT_BYTES = 14, 64
TABLE_WORDS = (SLOT_BYTES // 8) << TABLE_SLOT_BITS

RANK = BitField(cells.SITE.shift, 10)  # In a violation's last entry, among the bits that deduplicate violations.
RANKS_PER_CAUSE = 2 * MAX_UPSTREAM_TESTS  # A rank is `cause * RANKS_PER_CAUSE + test_index`.


class Cause(enum.IntEnum):
    """How a non-finite value relates to the operands of its test. A lower cause is nearer to the origin."""

    COMPUTED = 0  # A NaN from finite operands. Also the cause of every test of a boolean.
    COMPUTED_INFINITY = 1
    NAN_FROM_INFINITY = 2
    NAN_FROM_NAN = 3
    PROPAGATED = 4  # An infinity from one of `Tracing.recorded_operands`.
    LINKED = 5  # Any other infinity from a non-finite operand. Its snapshot is kept only for its links.


NAN_CAUSES = (Cause.COMPUTED, Cause.NAN_FROM_INFINITY, Cause.NAN_FROM_NAN)
INFINITY_CAUSES = (Cause.COMPUTED_INFINITY, Cause.PROPAGATED, Cause.LINKED)


class FloatFormat(NamedTuple):
    """The least bit patterns, without the sign, that are not finite and that are NaN. For f64, of the high word."""

    min_nonfinite: int
    min_nan: int


FLOAT_FORMATS = {
    "f64": FloatFormat(0x7FF00000, 0x7FF00001),
    "f32": FloatFormat(0x7F800000, 0x7F800001),
    "bf16": FloatFormat(0x7F80, 0x7F81),
    "f16": FloatFormat(0x7C00, 0x7C01),
    "f8E5M2": FloatFormat(0x7C, 0x7D),
    "f8E4M3FN": FloatFormat(0x7F, 0x7F),
}


class NanPolicy(enum.Enum):
    RECORD = enum.auto()
    MAY_BE_CONSTANT = enum.auto()  # A NaN is reported only if the search finds its origin.
    IGNORE = enum.auto()


class Tracing(NamedTuple):
    """How the test of a float relates to the kernel's other tests. Bit `n` of an operand mask is for operand `n`."""

    is_reported: bool = True  # If False, the test only leaves a snapshot for later tests.
    upstream_tests: tuple[int, ...] = ()  # For each operand, a mask of the tests whose values flow directly into it.
    recorded_operands: int = 0
    suspect_operands: int = 0  # An infinity is reported without an upstream snapshot only if it is one of these.
    nan_policy: NanPolicy = NanPolicy.RECORD
    opaque_inputs: int = 0  # A mask of the tests whose infinity can become a NaN in an op that no test observes.

    @property
    def linked_operands(self) -> int:
        return sum(bool(tests) << index for index, tests in enumerate(self.upstream_tests))


def count_words(type: Type) -> int:
    return 2 if type.element.bits == 64 else 1


def pack_values(values: Sequence[Any]) -> list[int]:
    """Return the four 64-bit words that hold the NumPy scalars `values`."""
    data = b"".join(int(to_bits(value)).to_bytes(max(value.itemsize, 4), "little") for value in values)
    words: list[int] = np.frombuffer(data.ljust(4 * MAX_WORDS, b"\0"), np.uint64).tolist()
    return words


class Snapshot(NamedTuple):
    """The snapshot in a violation."""

    test_index: int
    data: bytes

    @staticmethod
    def from_violation(violation: Violation) -> Snapshot:
        *words, fields = violation.address, *violation.entries
        return Snapshot(RANK.decode(fields) % RANKS_PER_CAUSE, np.array(words, np.uint64).tobytes())

    def unpack_values(self, types: Sequence[Type]) -> list[Any]:
        """Return the operands, which have `types`, as NumPy scalars."""
        offsets = itertools.accumulate((4 * count_words(type) for type in types), initial=0)
        values = []
        for type, offset in zip(types, offsets, strict=False):
            bits = int.from_bytes(self.data[offset : offset + type.itemsize], "little")
            values.append(to_scalar(bits, np.dtype(f"i{type.itemsize}")).view(to_dtype(type)))
        return values
