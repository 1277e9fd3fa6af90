"""Reports `invalid-assumption`: a false `tl.assume`, `tl.multiple_of`, `tl.max_contiguous` or `tl.max_constancy`.

The three hints are attributes of the op that defines the value. `analysis/axis_info.py` defines their meaning.
"""

from __future__ import annotations

import enum
import linecache
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from tritonkit.compiler.analysis.axis_info import AxisInfo, compute_axis_info
from tritonkit.compiler.analysis.dataflow import find_reachable
from tritonkit.compiler.analysis.integer.elements import Element
from tritonkit.compiler.analysis.memory_accesses import get_access
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.findings.records import Access, Finding, Kind, Severity, UncheckedItem
from tritonkit.compiler.gsan.checks.interface import ModuleCopy, Selection, ValueTest, get_spare_shared_bytes
from tritonkit.compiler.gsan.checks.values.descriptions import describe_op
from tritonkit.compiler.gsan.checks.values.float_flow import (
    is_dot,
    is_elementwise,
    is_in_combiner,
    is_rearrangement,
    strip_ops,
)
from tritonkit.compiler.gsan.checks.values.formulas import FormulaEmitter, FormulaPool
from tritonkit.compiler.gsan.kernel_info import KernelInfo
from tritonkit.compiler.gsan.snapshots import Snapshot
from tritonkit.compiler.gsan.violations import Violation
from tritonkit.compiler.gsan.widths import get_access_widths
from tritonkit.compiler.ir import types
from tritonkit.compiler.ir.builder import COMPARISONS, Builder
from tritonkit.compiler.ir.layout import Basis, Layout
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import MemoryOp, Trait
from tritonkit.compiler.ir.types import I1, I32, I64
from tritonkit.compiler.runtime.tensor_extents import HOST_ALIGNMENT

if TYPE_CHECKING:
    from tritonkit.compiler.gsan.launch_info import LaunchInfo

_ASSUME = "llvm.intr.assume"
_MAX_HINT_DISTANCE = 50  # In source lines, from the definition of a value to its hint.
_CLAMPING_OPS = ("arith.remsi", "arith.remui", "arith.select", "arith.minsi", "arith.minui")
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


class _Property(enum.Enum):
    """The names are those of `Axis`, and the values those of the functions in `triton.language`."""

    divisibility = "multiple_of"
    contiguity = "max_contiguous"
    constancy = "max_constancy"


class _Hint(NamedTuple):
    op: Op
    value: Value
    property: _Property
    dim: int
    declared: int
    tested: int  # Less than `declared` where a clamped index is tested only as far as accesses rely on it.
    run_length: int  # For divisibility, which applies only to the first element of each contiguous run.
    is_recomputed: bool = True  # Whether a run's first element is recomputed, or read from the tensor.
    spans_warps: bool = False  # Whether reading that element takes shared memory and a barrier.


def _is_integer(value: Value) -> bool:
    return value.type.kind is not types.Kind.MEMDESC and value.type.element.kind in (types.Kind.INT, types.Kind.POINTER)


def _get_layout(kernel_info: KernelInfo, type: types.Type) -> Layout:
    return kernel_info.kernel.compute_layouts(kernel_info.module, [type])[type]


class _Assumptions:
    """The assumptions of a kernel that are not proved. A rule indexes `assumes + hints + incomplete_hints`."""

    def __init__(self, kernel_info: KernelInfo) -> None:
        self._kernel_info, self.formulas = kernel_info, FormulaPool(kernel_info.flow)
        ops = [op for op in kernel_info.module.top.walk() if op.attributes or op.name == _ASSUME]
        ops = [op for op in ops if not is_in_combiner(op)]
        self.assumes = [op for op in ops if op.name == _ASSUME and not op.operands[0].constant]
        declared = [
            (op, property, sizes * max(len(op.result.type.shape) // len(sizes), 1))  # Equal sizes are printed once.
            for op in ops
            for property in _Property
            if (sizes := op.get_integers(f"tt.{property.name}")) and len(op.results) == 1 and _is_integer(op.result)
        ]
        self._proved: dict[Value, AxisInfo] = compute_axis_info(kernel_info.flow, trust_hints=False) if declared else {}
        self._trusted: dict[Value, AxisInfo] = compute_axis_info(kernel_info.flow) if declared else {}
        self.incomplete_hints: list[_Hint] = []  # Their runs span warps, and only each warp's part can be tested.
        hints = (self._build_hint(op, property, *pair) for op, property, sizes in declared for pair in enumerate(sizes))
        self.hints = list(filter(None, hints))

    def find_dependent_accesses(self, value: Value, *, is_unscaled: bool = False) -> list[Op]:
        """Return the accesses whose address depends on `value`; with `is_unscaled`, only through additions."""
        users = self._kernel_info.flow.users

        def get_dependents(current: Value) -> Iterator[Value]:
            for op in users.get(current, ()):
                if op.has_trait(Trait.FOR):
                    yield from (arg for arg in op.get_body().args if current in self._kernel_info.flow.get_sources(arg))
                elif not get_access(op) and not (is_unscaled and op.name in ("arith.muli", "arith.cmpi")):
                    yield from op.results

        return [op for each in find_reachable([value], get_dependents) for op in users.get(each, ()) if get_access(op)]

    def _is_matmul_edge_index(self, value: Value) -> bool:
        """`max_contiguous(multiple_of(rows % M, BLOCK), BLOCK)` is Triton's own idiom, but false in the last tile."""
        source = strip_ops(value, is_rearrangement).producer
        return bool(source and source.name in _CLAMPING_OPS) and any(map(is_dot, self._kernel_info.module.top.walk()))

    def _get_relied_length(self, value: Value) -> int:
        """Return the most elements in a vector of an access whose consecutive elements `value` selects."""
        ops, widths = self.find_dependent_accesses(value, is_unscaled=True), get_access_widths(self._kernel_info)
        sites = (site for site in self._kernel_info.sites if site.access.op in ops)
        return max((widths.site_bytes[site.index] // site.access.element_type.itemsize for site in sites), default=1)

    def _build_hint(self, op: Op, property: _Property, dim: int, declared: int) -> _Hint | None:
        value, type = op.result, op.result.type
        if dim >= max(len(type.shape), 1) or declared < 1:
            return None
        proved, run_length = self._proved[value].axes[dim], self._trusted[value].axes[dim].contiguity
        is_index_arithmetic = (
            bool(type.shape) and self.formulas.get_formula(Element.from_value(value)).is_index_arithmetic
        )
        tested, size = declared, type.shape[dim] if type.shape else 1
        if property is not _Property.constancy and run_length > 1 and self._is_matmul_edge_index(value):
            tested = min(declared, self._get_relied_length(value))
        if property is _Property.divisibility:
            if run_length == 1 and any(axis.contiguity > 1 for axis in self._trusted[value].axes):
                return None  # In the idiom `multiple_of(pointers, [16, 16])`, only the contiguous dimension matters.
            is_proved = proved.get_divisor(run_length, type.pointee.itemsize if type.has_pointers else 1) % tested == 0
            return None if is_proved else _Hint(op, value, property, dim, declared, tested, min(run_length, size))
        tested, spans_warps = min(tested & -tested, size), False
        if tested > 1 and not is_index_arithmetic:
            layout = _get_layout(self._kernel_info, type)
            bases = [
                basis
                for basis in layout.registers + layout.lanes
                if sum(map(bool, basis)) != 1 or sum(basis).bit_count() != 1
            ]
            warp_length = min(
                [tested, *(basis[dim] & -basis[dim] for basis in (*bases, *layout.warps, *layout.blocks) if basis[dim])]
            )
            spans_warps = warp_length < tested and getattr(proved, property.name) < tested
            if spans_warps and type.element_count * I64.itemsize > get_spare_shared_bytes(self._kernel_info.kernel):
                self.incomplete_hints.append(_Hint(op, value, property, dim, declared, warp_length, 1))
                tested, spans_warps = warp_length, False
        if getattr(proved, property.name) >= tested:
            return None
        return _Hint(op, value, property, dim, declared, tested, 1, is_index_arithmetic, spans_warps)


_get_assumptions = cache_per_kernel(_Assumptions)


def _get_comparison(assume: Op) -> Op | None:
    op = assume.operands[0].producer
    return op if op and op.name == "arith.cmpi" else None


def _emit_assume_test(rule: int, assume: Op, copy: ModuleCopy) -> ValueTest:
    op, comparison = copy.get_op(assume), _get_comparison(assume)
    builder = Builder(op)
    is_violated = builder.arith("xori", op.operands[0], 1)
    op.operands[0] = builder.constant(1, I1)  # The compiler would otherwise use the assumption to remove the test.
    return ValueTest(rule, builder, is_violated, list(map(copy.get_value, comparison.operands if comparison else ())))


def _emit_shuffled_run_start(builder: Builder, hint: _Hint, value: Value, layout: Layout) -> Value:
    def get_start_mask(bases: Iterable[Basis]) -> int:
        """Return the bits of a register or a lane index that the first element of a run keeps."""
        return sum(1 << bit for bit, basis in enumerate(bases) if not 0 < basis[hint.dim] < hint.tested)

    count, register_mask = layout.elements_per_thread, get_start_mask(filter(any, layout.registers))
    lines = [
        f".reg .b32 lane, low, high; mov.u32 lane, %tid.x; and.b32 lane, lane, {31 & ~get_start_mask(layout.lanes)};"
    ]
    for index in range(count):
        if index & register_mask == index:
            lines.append(f"mov.b64 {{low, high}}, ${count + index};")
            lines += (f"shfl.sync.bfly.b32 {half}, {half}, lane, 31, -1;" for half in ("low", "high"))
            lines += (f"mov.b64 ${n}, {{low, high}};" for n in range(count) if n & register_mask == index)
    text, constraints = "\n".join(["{ // run: start", *lines, "}"]), ",".join(["=l"] * count + ["l"] * count)
    return builder.inline_asm(text, constraints, [value], value.type, count)


def _emit_run_start(builder: Builder, hint: _Hint, value: Value, copy: ModuleCopy) -> Value:
    """Return, for each element of the i64 tensor `value`, the first element of its run."""
    if not (hint.is_recomputed or hint.spans_warps) and copy.is_compiled:
        return _emit_shuffled_run_start(builder, hint, value, _get_layout(copy.kernel_info, hint.value.type))
    if not hint.is_recomputed:
        starts = builder.arith("andi", builder.emit_indices(value.type.with_element(I32), hint.dim), -hint.tested)
        return builder.emit_value("tt.gather", [value, starts], value.type, axis=f"{hint.dim} : i32")
    pool = _get_assumptions(copy.kernel_info).formulas
    emitter = FormulaEmitter(pool, copy, builder, value.type, hint.op)
    emit_index = emitter.emit_index
    emitter.emit_index = lambda dim: builder.arith("andi", emit_index(dim), -hint.tested if dim == hint.dim else -1)
    return builder.cast("arith.extsi", emitter.emit_formula(pool.get_formula(Element.from_value(hint.value))), I64)


def _emit_hint_test(rule: int, hint: _Hint, copy: ModuleCopy) -> ValueTest:
    """The operands of the test are the element's value, its index, and the value that it should have."""
    op, type = copy.get_op(hint.op), hint.value.type
    if hint.property is _Property.divisibility and type.has_pointers and not copy.is_compiled:
        hint = hint._replace(tested=math.gcd(hint.tested, HOST_ALIGNMENT))
    builder = Builder(op, after=True)
    value = copy.get_value(hint.value)
    if is_elementwise(op) and "tt.constancy" in op.attributes:  # Triton computes only the first element of each run.
        value = builder.emit_value(op.name, op.operands, type, **op.properties)
    value = copy.emit_opaque_integer(builder, value)  # The hint would simplify its own test.
    index = builder.emit_indices(type.with_element(I32), hint.dim) if type.shape else builder.constant(0, I32)
    index, stride = builder.cast("arith.extsi", index, I64), type.pointee.itemsize if type.has_pointers else 1
    mask = MemoryOp(op).mask if op.has_trait(Trait.LOAD) else None
    if hint.property is _Property.divisibility:
        is_power_of_two = hint.tested.bit_count() == 1
        remainder = (
            builder.arith("andi", value, hint.tested - 1)
            if is_power_of_two
            else builder.arith("remsi", value, hint.tested)
        )
        # Triton may know of longer runs, in which the remainder consists of the low bits of the element's offset.
        expected = builder.arith("andi", remainder, builder.arith("muli", index, stride))
        is_run_start = builder.compare("eq", builder.arith("andi", index, hint.run_length - 1), 0)
        mask = builder.and_optional(is_run_start, mask)
        return ValueTest(rule, builder, builder.compare("ne", remainder, expected), [value, index, remainder], mask)
    step = builder.arith(
        "muli", builder.arith("andi", index, hint.tested - 1), stride * (hint.property is _Property.contiguity)
    )
    expected = builder.arith("addi", _emit_run_start(builder, hint, value, copy), step)
    return ValueTest(rule, builder, builder.compare("ne", value, expected), [value, index, expected], mask)


def _describe_hint(launch_info: LaunchInfo, hint: _Hint, program: int) -> Access:
    """A hint has no location of its own, so its line is the first with such a call from the value's definition on."""
    access = launch_info.describe_access(hint.op, hint.property.value, program)
    file, first_line = access.file or "", access.line or 0
    lines = range(first_line, first_line + _MAX_HINT_DISTANCE)
    hint_lines = (line for line in lines if f"{hint.property.value}(" in linecache.getline(file, line))
    return replace(access, line=next(hint_lines, access.line))


class AssumptionCheck:
    def select_ops(self, launch_info: LaunchInfo) -> list[Selection]:
        assumptions = _get_assumptions(launch_info.kernel_info)
        has_tests = assumptions.assumes or assumptions.hints or assumptions.incomplete_hints
        return [Selection(launch_info.kernel_info.module.top)] if has_tests else []

    def emit_conditions(self, selection: Selection, copy: ModuleCopy) -> Iterator[ValueTest]:
        assumptions = _get_assumptions(copy.kernel_info)
        for rule, assume in enumerate(assumptions.assumes):
            yield _emit_assume_test(rule, assume, copy)
        for rule, hint in enumerate(assumptions.hints, len(assumptions.assumes)):
            yield _emit_hint_test(rule, hint, copy)
        for rule, hint in enumerate(assumptions.incomplete_hints, len(assumptions.assumes) + len(assumptions.hints)):
            builder = Builder(copy.get_op(hint.op))
            yield ValueTest(rule, builder, builder.constant(1, I1))

    def diagnose_violation(
        self, launch_info: LaunchInfo, selection: Selection, rule: int, violation: Violation
    ) -> Finding | UncheckedItem:
        assumptions, snapshot = _get_assumptions(launch_info.kernel_info), Snapshot.from_violation(violation)
        if (incomplete_index := rule - len(assumptions.assumes) - len(assumptions.hints)) >= 0:
            hint = assumptions.incomplete_hints[incomplete_index]
            return launch_info.build_unchecked_item(
                f"values: tl.{hint.property.value}(..., {hint.declared}) on the value from "
                f"{launch_info.kernel_info.format_location(hint.op)} is tested only in runs of {hint.tested}, because "
                f"no shared memory is available to compare warps: declare at most {hint.tested}"
            )
        if rule < len(assumptions.assumes):
            assume, message = assumptions.assumes[rule], "the condition of tl.assume is false"
            accesses = [launch_info.describe_access(assume, "assume", violation.program)]
            if comparison := _get_comparison(assume):
                left, right = snapshot.unpack_values([operand.type for operand in comparison.operands])
                message += f": {left} {_RELATIONS[COMPARISONS[comparison.get_integer('predicate')][-2:]]} {right}"
        else:
            hint = assumptions.hints[rule - len(assumptions.assumes)]
            value, index, expected = map(int, snapshot.unpack_values([I64] * 3))
            format_value = hex if hint.value.type.has_pointers else str
            subject = f"element {index}" if hint.value.type.shape else "the value"
            detail = (
                f"which leaves the remainder {expected}"
                if hint.property is _Property.divisibility
                else f"not {format_value(expected)}"
            )
            message = (
                f"tl.{hint.property.value}(..., {hint.declared}) is false: {subject} is {format_value(value)}, {detail}"
            )
            accesses = [_describe_hint(launch_info, hint, violation.program)]
            accesses += [
                describe_op(launch_info, op, violation.program)
                for op in assumptions.find_dependent_accesses(hint.value)[:1]
            ]
        kernel_name = launch_info.kernel_info.kernel.name
        return Finding(
            Kind.INVALID_ASSUMPTION, Severity.ERROR, kernel_name, message, tuple(accesses), violation.occurrence_count
        )
