"""Tracks undefined elements through a shared buffer at run time, where the write that a read observes is not static.

A *flag buffer* is a second allocation of the buffer's type. Each view, write and read of the buffer is repeated on it,
just before the original op, so the kernel's own barriers order its accesses. Each bit of an element is a *flag*, which
is set if the buffer's element is undefined for one reason.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.gsan.checks.interface import ModuleCopy
from tritonkit.compiler.gsan.checks.values.float_flow import is_dot
from tritonkit.compiler.gsan.checks.values.formulas import FormulaEmitter, FormulaPool, Literal
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import OpView, SourceOp, Trait
from tritonkit.compiler.ir.types import I1, Kind, Type, get_integer_type, get_tensor_type

type FlagConditions = Sequence[tuple[int, Sequence[Literal]]]  # Each flag's bit, and literals that set it together.


class FlagRead(NamedTuple):
    """The flag `bit` of each element of `buffer`, an operand of `reader`."""

    reader: Op
    buffer: Value
    writers: tuple[Op, ...]
    bit: int
    uniform_dims: tuple[int, ...]  # The dimensions along which the flag is constant. The result omits them.

    @property
    def loaded_type(self) -> Type:
        result = self.reader.result.type
        shape = self.buffer.type.shape if is_dot(self.reader) else result.shape
        return get_tensor_type(shape, self.buffer.type.element, result.encoding)

    @property
    def result_type(self) -> Type:
        return functools.reduce(_remove_dim, reversed(self.uniform_dims), self.loaded_type).with_element(I1)


def _remove_dim(type: Type, dim: int) -> Type:
    shape = type.shape[:dim] + type.shape[dim + 1 :]
    encoding = f"#ttg.slice<{{dim = {dim}, parent = {type.encoding}}}>"
    return get_tensor_type(shape, type.element, encoding) if shape else type.element


def find_allocation_axes(flow: Flow, view: Value) -> tuple[int, ...] | None:
    """Return the allocation's axis, as a negative index, for each dimension of `view`. None if `view` is reshaped."""
    rank, results = len(view.type.shape), set[tuple[int, ...] | None]()
    for op in (root.producer for root in flow.find_roots(view)):
        if op and op.name in ("ttg.memdesc_index", "ttg.memdesc_subslice", "ttg.memdesc_trans"):
            axes = find_allocation_axes(flow, SourceOp(op).source)
            results.add(axes and tuple(axes[dim] for dim in op.get_integers("order") or range(-rank, 0)))
        else:
            results.add(tuple(range(-rank, 0)) if op and op.has_trait(Trait.ALLOCATION) else None)
    return results.pop() if len(results) == 1 else None


def _emit_conjunction(builder: Builder, flags: Value, dim: int) -> Value:
    """Return the bitwise AND of the integers `flags` along `dim`."""
    reduction = builder.emit_op("tt.reduce", [flags], axis=f"{dim} : i32")
    body = builder.add_region(reduction)
    combined = body.arith("andi", *(body.block.add_arg(flags.type.element) for _ in range(2)))
    body.block.ops[-1].name, body.block.ops[-1].operands = "tt.reduce.return", [combined]
    return reduction.add_result(_remove_dim(flags.type, dim))


class FlagEmitter:
    """Defines, in `copy`, the values in `reads`. `get_conditions` returns the flags that a write sets."""

    def __init__(
        self,
        copy: ModuleCopy,
        formulas: FormulaPool,
        reads: dict[Value, FlagRead],
        get_conditions: Callable[[Op], FlagConditions],
    ) -> None:
        self._copy, self._formulas, self._reads, self._get_conditions = copy, formulas, reads, get_conditions
        self._views: dict[Value, list[Value]] = {}  # The flag buffer's view for each view of the copy.
        self._repeated_writers: set[Op] = set()
        self._emit_load = functools.cache(self._emit_flag_load)

    def define_values(self, literals: Iterable[Literal]) -> None:
        """Emit the flag reads that `literals` depend on, and the writes that they observe."""
        values = {value for literal in literals for value in literal.formula.values}
        for value, read in list(self._reads.items()):
            if value in values and value not in self._copy.added_values:
                self._copy.added_values[value] = self._emit_read(read)
                for writer in read.writers:
                    self._repeat_write(writer)

    def _get_view(self, view: Value) -> list[Value]:
        if view not in self._views:
            op = view.producer
            if op and op.name == "ttng.warp_group_dot_wait":
                self._views[view] = self._get_view(op.operands[op.results.index(view)])
            elif op and op.has_trait(Trait.ALLOCATION):
                zeros = [Builder(op).constant(0, value.type) for value in op.operands]
                self._views[view] = self._repeat_op(op, *zeros).results
            elif op and op.has_trait(Trait.MEMDESC_VIEW, Trait.SELECT):
                self._views[view] = self._repeat_op(op).results
            else:
                flow = Flow(self._copy.get_op(self._copy.kernel_info.module.top).module)
                flow.add_companion_values(view, [view.type], self._views, self._get_view)
        return self._views[view]

    def _repeat_op(self, op: Op, flags: Value | None = None) -> Op:
        """Insert a copy of `op` that accesses the flag buffer and, if `op` is a write, stores `flags`."""
        operands = [self._get_view(each)[0] if each.type.kind is Kind.MEMDESC else each for each in op.operands]
        view = OpView(Builder(op).emit_op(op.name, operands, **op.properties))
        for result in op.results:
            view.op.add_result(result.type)
        if flags:
            view.set_value("values" if view.get_values("values") else "value", flags)
        for indices in view.get_values("indices"):  # `SharedIndexCheck` replaces only the original's invalid indices.
            size = SourceOp(op).source.type.shape[op.get_integer("axis")]
            view.set_value("indices", Builder(view.op).arith("andi", indices, size - 1))
        return view.op

    def _repeat_write(self, writer: Op) -> None:
        if writer in self._repeated_writers:
            return
        self._repeated_writers.add(writer)
        op, (value,) = self._copy.get_op(writer), OpView(writer).get_values("value", "values")
        conditions = self._get_conditions(writer)
        self.define_values(literal for _, literals in conditions for literal in literals)
        allocation = self._get_view(op.result)[0].producer if op.has_trait(Trait.ALLOCATION) else None
        builder, type = Builder(allocation or op), value.type.with_element(get_integer_type(value.type.element.bits))
        emitter, flags = FormulaEmitter(self._formulas, self._copy, builder, type, writer), builder.constant(0, type)
        for bit, literals in conditions:
            is_set = functools.reduce(builder.and_optional, map(emitter.emit_literal, literals))
            flags = builder.arith("ori", flags, builder.select(is_set, builder.constant(1 << bit, type), 0))
        flags = builder.cast("tt.bitcast", flags, value.type.element)
        if allocation:
            allocation.operands = [flags]
        else:
            self._repeat_op(op, flags)

    def _emit_flag_load(self, reader: Op, buffer: Value, type: Type) -> Value:
        op = self._copy.get_op(reader)
        if not is_dot(op):
            return self._repeat_op(op).result
        views = self._get_view(self._copy.get_value(buffer))
        return Builder(op).emit_value("ttg.local_load", views, type)

    def _emit_read(self, read: FlagRead) -> Value:
        flags = self._emit_load(read.reader, read.buffer, read.loaded_type)
        builder = Builder(self._copy.get_op(read.reader))
        flags = builder.cast("tt.bitcast", flags, get_integer_type(flags.type.element.bits))
        for dim in reversed(read.uniform_dims):
            flags = _emit_conjunction(builder, flags, dim)
        return builder.compare("ne", builder.arith("andi", flags, 1 << read.bit), 0)
