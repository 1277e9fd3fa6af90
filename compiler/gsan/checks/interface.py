"""The interface of a check: a rule about single ops, tested by IR that the GPU and the executor both run.

A check selects its ops, emits its conditions and builds its findings, so a new one is one module and one entry in
`registry.py`. Its conditions read only the kernel's values and parameters, and their reports go to device memory, so
they need no host code between launches. Bounds and races are not checks in this sense: they keep state in a shadow.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from tritonkit.compiler.analysis.clusters import Cluster
from tritonkit.compiler.analysis.synchronization import may_wait_for_programs
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.findings.records import Finding, UncheckedItem
from tritonkit.compiler.gsan.snapshots import Tracing
from tritonkit.compiler.gsan.tile_ranges import TileRanges
from tritonkit.compiler.gsan.tiles import DescriptorResolver
from tritonkit.compiler.gsan.violations import Violation
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import MemoryOp
from tritonkit.compiler.ir.types import I32, I64, get_integer_type
from tritonkit.compiler.runtime.occupancy import get_target

if TYPE_CHECKING:
    from tritonkit.compiler.gsan.kernel_info import KernelInfo
    from tritonkit.compiler.gsan.launch_info import LaunchInfo


class Condition(NamedTuple):
    """The test of one rule at one op."""

    rule: enum.IntEnum  # Below `registry.MAX_RULES`.
    builder: Builder  # Where the report goes: before the op, or after it if the rule reads a result.
    is_violated: Value  # An i1 scalar or tensor.
    payload: Value  # An i64 scalar, or a tensor of the same shape. `Violation.address` holds that of the first report.
    may_trap: bool = False  # Whether the op can then destroy the CUDA context, so the report must reach the host first.


class ValueTest(NamedTuple):
    """The test of one rule that records operand values, and costs about one instruction for each element that passes.

    `snapshots.Snapshot.from_violation` returns the operands of one faulty element. The count is that of programs.
    """

    rule: int  # Below `registry.MAX_RULES`.
    builder: Builder
    tested: Value  # An element is faulty if it is a true i1, or a float that is not finite.
    operands: Sequence[Value] = ()  # Scalars, or tensors like `tested`. At most `snapshots.MAX_WORDS` words in all.
    mask: Value | None = None  # The elements to test.
    tracing: Tracing = Tracing()


class Selection(NamedTuple):
    """An op of the kernel's original module that a check tests. A check of many ops may select the module itself."""

    op: Op
    detail: tuple[int, ...] = ()  # Anything else that the emitted code depends on.


def get_spare_shared_bytes(kernel: Kernel) -> int:
    """Return the shared memory that a check may add to `kernel`.

    It is 0 in a cluster, and where programs may wait for each other, because fewer of them would be resident.
    """
    metadata = kernel.compiled.metadata
    is_cooperative = getattr(metadata, "launch_cooperative_grid", False) or may_wait_for_programs(kernel.module)
    if is_cooperative or Cluster(kernel.module).size > 1:
        return 0
    return get_target(kernel).shared_bytes - getattr(metadata, "shared", 0)


class ModuleCopy:
    """Maps the original module, which checks analyze, to the copy that is being instrumented."""

    def __init__(
        self, kernel_info: KernelInfo, copied_ops: Sequence[Op], descriptors: DescriptorResolver, *, is_compiled: bool
    ) -> None:
        """`copied_ops` are the ops of the copy in walk order, listed before any op was inserted."""
        self.kernel_info, self.descriptors, self.is_compiled = kernel_info, descriptors, is_compiled
        self.added_values: dict[Value, Value] = {}  # For each placeholder value of an analysis, its definition.
        self.tile_ranges = TileRanges()  # Of the copy's values.
        self._read_backs: list[tuple[Op, MemoryOp]] = []
        self._ops = dict(zip(kernel_info.module.top.walk(), copied_ops, strict=True))

    def get_op(self, op: Op) -> Op:
        return self._ops[op]

    def get_value(self, value: Value) -> Value:
        if value in self.added_values:
            return self.added_values[value]
        if isinstance(owner := value.owner, Op):
            return self._ops[owner].results[owner.results.index(value)]
        blocks, copies = (itertools.chain(*op.regions) for op in (owner.parent, self._ops[owner.parent]))
        return list(copies)[list(blocks).index(owner)].args[owner.args.index(value)]

    def emit_opaque_integer(self, builder: Builder, value: Value) -> Value:
        """Return the integer or pointer `value` as an i64 about which the compiler knows nothing."""
        wide = builder.cast("tt.ptr_to_int" if value.type.has_pointers else "arith.extsi", value, I64)
        return builder.inline_asm("mov.b64 $0, $1;", "=l,l", [wide], wide.type) if self.is_compiled else wide

    def emit_atomic_sum(self, builder: Builder, atomic: MemoryOp) -> Value:
        """Return the 16-bit floats in memory after the atomic addition `atomic`.

        A use of the atomic's result can add a barrier and shared memory, so compiled code loads them instead.
        """
        if not self.is_compiled:
            return builder.arith("addf", atomic.op.result, atomic.value)
        load = ".reg .pred p; mov.b16 $0, 0; setp.ne.u32 p, $2, 0; @p ld.volatile.global.b16 $0, [$1];"
        text = f"{{ // snapshot: load\n{load}\n}}"
        operands = [
            builder.cast("tt.ptr_to_int", atomic.pointer, I64),
            builder.constant(1, atomic.pointer.type.with_element(I32)),
        ]
        bits = builder.inline_asm(text, "=h,l,r", operands, atomic.value.type.with_element(get_integer_type(16)))
        assert bits.producer
        self._read_backs.append((bits.producer, atomic))
        return builder.cast("tt.bitcast", bits, atomic.value.type.element)

    def apply_final_masks(self) -> None:
        """Give each load of `emit_atomic_sum` the mask of its atomic, once that suppresses invalid addresses."""
        for load, atomic in self._read_backs:
            if atomic.mask:
                load.operands[1] = Builder(load).cast("arith.extui", atomic.mask, I32)


class Check(Hashable, Protocol):
    def select_ops(self, launch_info: LaunchInfo) -> Iterable[Selection]:
        """Return the ops that this launch is not proved to run correctly.

        The launch's integers may be traced, and the result is reused for all launches that take the same branches.
        """

    def emit_conditions(self, selection: Selection, copy: ModuleCopy) -> Iterable[Condition | ValueTest]:
        """Emit the tests of `selection` into `copy`."""

    def diagnose_violation(
        self, launch_info: LaunchInfo, selection: Selection, rule: int, violation: Violation
    ) -> Finding | UncheckedItem | None:
        """Return the diagnostic for a violation of `rule`, or None if the recorded values show that it is harmless."""
