"""Tests the indices of gathers and scatters on shared memory. They are data, which the host's check does not see."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tritonkit.compiler.analysis.clusters import Cluster
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.findings.records import Finding, Kind, Severity
from tritonkit.compiler.gsan.checks.interface import Condition, ModuleCopy, Selection
from tritonkit.compiler.gsan.violations import Violation
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Module, Op, Value
from tritonkit.compiler.ir.ops import IndexedBufferOp
from tritonkit.compiler.ir.types import I64, get_integer_type

if TYPE_CHECKING:
    from tritonkit.compiler.gsan.launch_info import LaunchInfo

_ACTIONS = {"ttg.local_gather": "gather", "ttg.local_scatter": "scatter", "ttg.local_atomic_scatter_rmw": "atomic"}


class _Rule(enum.IntEnum):
    OUT_OF_RANGE = 0
    CONFLICT = 1


@cache_per_kernel
def _find_indexed_ops(module: Module) -> list[Selection]:
    return [Selection(op) for op in module.top.walk() if op.name in _ACTIONS]


def _get_axis_size(op: Op) -> int:
    return IndexedBufferOp(op).source.type.shape[op.get_integer("axis")]


def _emit_is_overwritten(builder: Builder, op: Op, cluster: Cluster) -> Value:
    """Read back the elements of the scatter `op`. Triton puts a barrier for the block's threads before that read."""
    scatter = IndexedBufferOp(op)
    if cluster.is_split_along(scatter.source.type, op.get_integer("axis")) and cluster.allows_extra_barrier():
        builder.emit_op("ttng.cluster_barrier")
    operands, type = [scatter.source, scatter.indices], scatter.values.type
    stored = builder.emit_value("ttg.local_gather", operands, type, axis=op.properties["axis"])
    integer_type = get_integer_type(type.element.bits)
    return builder.compare("ne", *(builder.cast("tt.bitcast", each, integer_type) for each in (stored, scatter.values)))


class SharedIndexCheck:
    def select_ops(self, launch_info: LaunchInfo) -> list[Selection]:
        return _find_indexed_ops(launch_info.kernel_info.module)

    def emit_conditions(self, selection: Selection, copy: ModuleCopy) -> Iterator[Condition]:
        """An index outside the buffer is replaced by 0, so that the CUDA context survives."""
        view, before = IndexedBufferOp(op := copy.get_op(selection.op)), Builder(op)
        indices = before.cast("arith.extsi", view.indices, I64)
        is_outside = before.and_optional(before.compare("uge", indices, _get_axis_size(op)), view.mask)
        view.indices = before.select(is_outside, before.constant(0, view.indices.type), view.indices)
        yield Condition(_Rule.OUT_OF_RANGE, before, is_outside, indices)
        if not op.results:
            after = Builder(op, after=True)
            is_overwritten = _emit_is_overwritten(after, op, Cluster(copy.kernel_info.module))
            yield Condition(_Rule.CONFLICT, after, is_overwritten, indices)

    def diagnose_violation(
        self, launch_info: LaunchInfo, selection: Selection, rule: int, violation: Violation
    ) -> Finding:
        op, index = selection.op, (violation.address + (1 << 63)) % (1 << 64) - (1 << 63)
        kind, message = Kind.SHARED_RACE, f"this scatter stores different values at index {index} of a shared buffer"
        if rule == _Rule.OUT_OF_RANGE:
            kind, message = Kind.OUT_OF_BOUNDS, f"index {index} is outside a shared buffer of {_get_axis_size(op)}"
        access = launch_info.describe_access(op, _ACTIONS[op.name], violation.program)
        return Finding(kind, Severity.ERROR, launch_info.kernel_info.kernel.name, message, (access,))
