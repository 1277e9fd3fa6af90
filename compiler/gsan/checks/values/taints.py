"""Finds the elements of a value that derive from an undefined one, as conditions on the element's index.

A masked load without `other` leaves elements undefined, and so does an integer division by zero. NVIDIA targets supply
zeros for such a load, and many kernels rely on that, so an element stops being undefined where a zero has no effect:
along the summed dimension of a dot, and when it is added to other data.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tritonkit.compiler.analysis.dataflow import Flow, find_reachable
from tritonkit.compiler.analysis.integer.elements import Element
from tritonkit.compiler.analysis.memory_accesses import get_access
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.gsan.checks.interface import get_spare_shared_bytes
from tritonkit.compiler.gsan.checks.values.combiners import find_swapped_axis, get_reduced_value, is_sort_input
from tritonkit.compiler.gsan.checks.values.flag_buffers import FlagConditions, FlagRead, find_allocation_axes
from tritonkit.compiler.gsan.checks.values.float_flow import (
    FloatFlow,
    get_accumulator,
    get_constant,
    is_dot,
    is_elementwise,
    is_rearrangement,
    strip_ops,
)
from tritonkit.compiler.gsan.checks.values.formulas import Dims, Formula, FormulaPool, Literal, is_visible
from tritonkit.compiler.gsan.checks.values.pipelining import Delay
from tritonkit.compiler.ir.nodes import Block, Op, Value
from tritonkit.compiler.ir.ops import ConditionalOp, MemoryOp, OpView, Trait
from tritonkit.compiler.ir.types import I1, Kind

_OPS_PER_STACK = 50  # A longer chain of ops continues on a new thread, to stay within Python's recursion limit.
_MAX_TAINTS = 32  # For each element.
_DIVISIONS = re.compile(r"arith\.((floor|ceil)?div|rem)[su]i")
_CASTS = re.compile(r"arith\.(ext\w+|trunc\w|[su]itofp|fpto[su]i)|tt\.(fp_to_fp|bitcast)")
_ZERO_PRESERVING_OPS = re.compile(rf"{_CASTS.pattern}|arith\.(negf|mul[fi]|andi)|math\.(abs[fi]|sqrt|tanh|sin|erf)")
_CONDITIONAL_INSTRUCTIONS = re.compile(r"@|selp|slct|cndmask")
_ZERO_PRESERVING_ASSEMBLY = re.compile(r"\s*(mov|cvt|abs|neg|sqrt|tanh|sin)\.[^;]+;\s*")
_BUFFER_READS = ("ttg.local_load", "ttg.local_gather", "ttng.tmem_load")
_FLAG_WRITES = ("ttg.local_alloc", "ttg.local_store", "ttg.local_scatter")  # They can be repeated on a flag buffer.
_INDEXED_OPS = ("ttg.local_gather", "ttg.local_scatter")
ADDITIONS = ("arith.addf", "arith.addi", "arith.subf", "arith.subi", "arith.ori", "arith.xori")


class Taint(NamedTuple):
    """An element is undefined because of `source` wherever `origin` and all of `conditions` hold."""

    source: Op
    origin: Literal  # The element is masked off, or the divisor is zero.
    conditions: tuple[Literal, ...]  # No later mask has removed the element.
    is_zero: bool  # Whether the element is zero if the load supplies zeros.
    is_from_dot: bool = False  # It is in a row or a column of zeros that a dot made of a masked operand.
    may_be_discarded: bool = False  # It is an operand of inline assembly whose result may not depend on it.

    @property
    def literals(self) -> tuple[Literal, ...]:
        return self.origin, *self.conditions

    def map_formulas(self, function: Callable[[Formula], Formula]) -> Taint:
        origin, *conditions = (Literal(function(each.formula), each.is_true) for each in self.literals)
        return self._replace(origin=origin, conditions=tuple(conditions))

    def subsumes(self, other: Taint) -> bool:
        """Return whether `other` only adds conditions to this taint, so that this one's test finds its faults too."""
        has_no_extra_flag = (
            self.is_zero <= other.is_zero
            and self.is_from_dot <= other.is_from_dot
            and self.may_be_discarded <= other.may_be_discarded
        )
        return has_no_extra_flag and self.origin == other.origin and set(self.conditions) < set(other.conditions)

    def is_invariant(self, loop: Op) -> bool:
        return all(is_invariant(literal, loop) for literal in self.literals)


class _FlagKey(NamedTuple):
    """What the taints that share a bit of a flag buffer have in common. See `flag_buffers.py`."""

    source_location: str
    is_zero: bool
    is_from_dot: bool
    may_be_discarded: bool
    varying_axes: frozenset[int] | None  # The allocation's axes along which the flag may vary. None for all.


def is_invariant(literal: Literal, loop: Op) -> bool:
    return all(is_visible(value, loop) for value in literal.formula.values)


def is_load(op: Op) -> bool:
    return op.has_trait(Trait.LOAD, Trait.ASYNC_COPY)


def restrict_taints(taints: Iterable[Taint], conditions: Iterable[Literal]) -> list[Taint]:
    """Return `taints` for the elements at which `conditions` hold, without those that contradict them."""
    conditions = list(conditions)
    restricted = (taint._replace(conditions=tuple(dict.fromkeys([*taint.conditions, *conditions]))) for taint in taints)
    return [
        taint for taint in restricted if not any(literal.negate() in taint.conditions for literal in taint.literals)
    ]


def _strip_casts(element: Element) -> Element:
    while (op := element.value.producer) and _CASTS.fullmatch(op.name) and element.value.type.element != I1:
        (element,) = element.get_operands(op)
    return element


def _strip_buffers(element: Element) -> Element:
    """Return the element of the tensor that initialized a buffer, or else that of the buffer without transpositions."""
    value, dims = element
    op = value.producer
    if op and op.name == "ttg.memdesc_trans":
        order = op.get_integers("order")
        return _strip_buffers(Element(op.operands[0], tuple(dims[order.index(n)] for n in range(len(dims)))))
    is_constant_buffer = op and op.has_trait(Trait.ALLOCATION) and op.operands and "mutable" not in value.type.text
    if op and (is_constant_buffer or op.name == "ttg.local_load"):
        return _strip_buffers(Element.from_value(op.operands[0], dims))
    return Element.from_value(value, dims)


def _get_read_buffers(op: Op) -> list[Value]:
    operands = op.operands[: 2 if is_dot(op) else op.name in (*_BUFFER_READS, "ttng.tmem_copy")]
    return [operand for operand in operands if operand.type.kind is Kind.MEMDESC]


def _get_written_tensor(writer: Op) -> Value | None:
    """Return the tensor that `writer` moves from registers to a buffer, if any."""
    tensors = (operand for operand in writer.operands if operand.type.kind is Kind.TENSOR)
    return None if is_dot(writer) or is_load(writer) or get_access(writer) else next(tensors, None)


def _find_last_writer(reader: Op, writers: Collection[Op]) -> Op | None:
    """Return the one of `writers` that is the last to run before `reader` on every path, if there is one."""
    for op in (reader, *reader.iter_ancestors()):
        if not op.parent or (op is not reader and any(inner in writers for inner in op.walk())):
            break
        for earlier in reversed(op.parent.ops[: op.parent.ops.index(op)]):
            if any(inner in writers for inner in earlier.walk()):
                return earlier if earlier in writers else None
    return None


def _get_unused_dim(dims: Dims) -> int:
    return max((dim or 0 for dim in dims), default=0) + 1


def _is_source(op: Op) -> bool:
    if is_load(op):
        return MemoryOp(op).mask is not None and MemoryOp(op).other is None
    if not _DIVISIONS.fullmatch(op.name):
        return False
    divisor = strip_ops(
        op.operands[1], lambda each: is_rearrangement(each) or each.name in ("arith.extsi", "arith.extui")
    )
    name, operands = (divisor.producer.name, divisor.producer.operands) if divisor.producer else ("", [])
    is_clamped = name in ("arith.maxsi", "arith.maxui") and any((each.constant or 0) > 0 for each in operands)
    return not (divisor.constant or is_clamped or name == "tt.get_num_programs")


class TaintAnalysis:
    def __init__(self, flow: Flow, kernel: Kernel) -> None:
        self.flow, self.formulas, self._kernel = flow, FormulaPool(flow), kernel
        self._sources = set(filter(_is_source, flow.module.top.walk()))
        if (
            kernel.is_gluon
        ):  # Its asynchronous copy takes no `other`, so kernels rely on the zeros that cp.async writes.
            self._sources = {op for op in self._sources if not op.has_trait(Trait.ASYNC_COPY)}
        starts = [op.operands[1] if op.has_trait(Trait.ASYNC_COPY) else op.result for op in self._sources]
        # In a `tl` kernel, the compiler manages shared memory, and `_get_operand_taints` handles its buffers.
        reads = [
            (op, buffer)
            for op in (flow.module.top.walk() if self._sources else ())
            for buffer in _get_read_buffers(op)
            if kernel.is_gluon or op.name == "ttng.tmem_load"
        ]
        self._writers = {buffer: self._float_flow.find_writers(buffer) for _, buffer in reads}
        self._readers: dict[Op, list[Op]] = {}
        for reader, buffer in reads:
            for writer in self._writers[buffer]:
                self._readers.setdefault(writer, []).append(reader)
        self.flag_reads: dict[Value, FlagRead] = {}  # By the placeholder value that formulas refer to.
        self._flag_bits: dict[_FlagKey, int] = {}
        self._flagged_allocations: set[Value] = set()
        self._active_readers: set[Op] = set()  # Terminates a cycle through buffers that only dots access.
        self._reached = set(find_reachable(starts, self._get_dependent_values))
        self._taints: dict[Element, list[Taint]] = {}
        self.dropped_taints: list[tuple[Op, Taint]] = []  # Those over `_MAX_TAINTS`, each after its value's op.
        self._depth = 0

    @functools.cached_property
    def _float_flow(self) -> FloatFlow:
        return FloatFlow(self.flow)

    def _get_dependent_values(self, value: Value) -> list[Value]:
        producer = value.producer
        values = producer.operands[:1] if producer and producer.has_trait(Trait.MEMDESC_VIEW) else []
        for op in self.flow.users.get(value, ()):
            values += op.get_body().args if op.has_trait(Trait.FOR) else op.results
            readers = find_reachable(self._readers.get(op, ()), lambda reader: self._readers.get(reader, ()))
            values += [result for reader in readers for result in reader.results]
            if op.name == "scf.yield" and op.parent:
                values += op.parent.parent.results
        return values

    def get_taints(self, element: Element) -> list[Taint]:
        if element.value not in self._reached:
            return []
        if element not in self._taints:
            self._taints[element] = []  # Terminates a cycle through shared memory.
            self._depth += 1
            if self._depth % _OPS_PER_STACK:
                taints = self._compute_taints(element)
            else:
                with ThreadPoolExecutor(1) as executor:
                    taints = executor.submit(self._compute_taints, element).result()
            self._depth -= 1
            taints = sorted(taints, key=lambda taint: taint.may_be_discarded)
            first_taints = {taint[1:3]: taint for taint in reversed(taints)}
            taints = list(first_taints.values())[::-1]
            if len(taints) > _MAX_TAINTS:
                taints = [taint for taint in taints if not any(other.subsumes(taint) for other in taints)]
            self._taints[element] = taints[:_MAX_TAINTS]
            op = element.value.producer
            self.dropped_taints += [(op, taint) for taint in taints[_MAX_TAINTS:] if op]
        return self._taints[element]

    def get_mask_conditions(self, mask: Value | None, dims: Dims | None = None) -> list[Literal]:
        return self.formulas.get_conjuncts(Element.from_value(mask, dims)) if mask else []

    def _compute_taints(self, element: Element) -> list[Taint]:
        value, op = element.value, element.value.producer
        if not op:
            assert isinstance(value.owner, Block)
            loop = value.owner.parent
            return self._compute_carried_taints(loop, element) if loop.has_trait(Trait.FOR) else []
        if op.has_trait(Trait.LOAD):
            return self._compute_load_taints(op, element)
        if op.name in _BUFFER_READS:
            return self._get_operand_taints(op.operands[0], element.dims, op)
        if op.name == "ttng.warp_group_dot_wait":
            return self.get_taints(Element.from_value(op.operands[op.results.index(value)], element.dims))
        if is_dot(op):
            return self._compute_dot_taints(op, element)
        if op.has_trait(Trait.LOOP):
            return self._compute_loop_taints(op, element)
        if op.has_trait(Trait.SELECT, Trait.IF):
            return self._compute_choice_taints(op, element)
        if op.name == "tt.reshape":
            return self._compute_reshape_taints(op, element)
        if op.name == "tt.split":
            return self._get_indexed_taints(op.operands[0], element.dims, len(element.dims), op.results.index(value))
        if op.name == "tt.join":
            return self._compute_join_taints(op, element)
        if op.name == "tt.gather":
            return self._compute_gather_taints(op, element)
        if op.name == "tt.elementwise_inline_asm":
            return self._compute_assembly_taints(op, element)
        if op.name == "tt.reduce":
            return self.split_reduced_taints(op, element)[0]
        if (axis := find_swapped_axis(op)) is not None:
            return self._compute_swap_taints(op, element, axis)
        if is_elementwise(op) or op.name in ("tt.addptr", "tt.bitcast", "tt.int_to_ptr"):
            return self._compute_elementwise_taints(op, element)
        return []

    def _compute_carried_taints(self, loop: Op, element: Element) -> list[Taint]:
        """A pointer keeps its initial taints. A value that each iteration replaces has those of the previous one."""
        if not (sources := self.flow.get_sources(element.value)):
            return []
        initial, update = (Element.from_value(source, element.dims) for source in sources)
        if element.value.type.has_pointers:
            return self.get_taints(initial)
        if element.value in self.flow.find_data_dependencies([update.value]):  # An accumulator is a use in itself.
            return []
        initial_taints, later_taints = self.get_taints(initial), self.get_taints(update)
        delay_formula = functools.partial(self.formulas.delay_formula, delay=Delay(loop, 1))
        is_first = self.formulas.build_first_iteration_test(loop)
        return [
            *restrict_taints(initial_taints, [is_first]),
            *restrict_taints((taint.map_formulas(delay_formula) for taint in later_taints), [is_first.negate()]),
        ]

    def _compute_load_taints(self, op: Op, element: Element) -> list[Taint]:
        """A load from an undefined address has no effect of its own, but its result is undefined."""
        view = MemoryOp(op)
        conditions = self.get_mask_conditions(view.mask, element.dims)
        taints = [Taint(op, literal.negate(), (), True) for literal in conditions if op in self._sources]
        address_taints = restrict_taints(self.get_taints(Element.from_value(view.pointer, element.dims)), conditions)
        return taints + [taint._replace(is_zero=False) for taint in address_taints]

    def _get_operand_taints(self, value: Value, dims: Dims, reader: Op) -> list[Taint]:
        """Return the taints of a tensor, or of a buffer that holds a tensor or that a pipelined load fills."""
        if self._kernel.is_gluon and value.type.kind is not Kind.MEMDESC:
            return self.get_taints(Element.from_value(value, dims))
        operand = Element(value, dims)
        value, dims = element = operand if reader.name in _INDEXED_OPS else _strip_buffers(operand)
        if value.type.kind is not Kind.MEMDESC:
            return self.get_taints(element)
        if writers := self._writers.get(operand.value):
            return self._compute_buffer_taints(reader, operand, writers)
        op = value.producer
        pipelines = self.formulas.pipelines
        if not (op and op.name == "ttg.memdesc_index" and (copy := pipelines.find_copy(value, reader))):
            return []
        predicates = [literal for each in pipelines.stage_predicates for literal in self.get_mask_conditions(each)]
        conditions = (each for each in self.get_mask_conditions(MemoryOp(copy).mask, dims) if each not in predicates)
        taints = (Taint(copy, literal.negate(), (), True) for literal in conditions if copy in self._sources)
        delay_formula = functools.partial(self.formulas.delay_formula, delay=pipelines.delays[copy])
        return [taint.map_formulas(delay_formula) for taint in taints]

    def _get_written_taints(self, writer: Op, dims: Dims | None = None) -> list[Taint]:
        buffer = FloatFlow.get_written_buffers(writer)[0]
        if is_dot(writer):
            return self._compute_dot_taints(writer, Element.from_value(buffer, dims))
        if writer.name == "ttng.tmem_copy":
            return self._get_operand_taints(*Element.from_value(writer.operands[0], dims), writer)
        tensor = _get_written_tensor(writer)
        return self.get_taints(Element.from_value(tensor, dims)) if tensor else []

    def _compute_buffer_taints(self, reader: Op, operand: Element, writers: list[Op]) -> list[Taint]:
        """Return the taints of the last write if it is static, and otherwise one for each flag that a write may set."""
        buffer, dims = _strip_buffers(operand)
        last_writer = _find_last_writer(reader, writers)
        is_indexed = any(op.name in _INDEXED_OPS for op in (reader, last_writer or reader))
        if last_writer and not is_indexed and buffer is FloatFlow.get_written_buffers(last_writer)[0]:
            return self._get_written_taints(last_writer, dims)
        if not self._kernel.is_gluon or reader in self._active_readers:
            return []
        self._active_readers.add(reader)
        flags = {key: taint for writer in writers for key, taint in self._list_flags(writer)}
        if any(map(is_dot, writers)):  # A zero in an accumulator is added to other data.
            flags = {key: taint for key, taint in flags.items() if taint.is_from_dot or not taint.is_zero}
        # A correct kernel rarely divides by zero, so a test at the division is enough.
        load_keys = [key for key, taint in flags.items() if is_load(taint.source)]
        has_flags = bool(load_keys) and self._reserve_flag_buffer(reader, operand.value, writers, load_keys)
        self._active_readers.remove(reader)
        taints = []
        for key, taint in flags.items():
            uniform_dims = self._find_uniform_dims(reader, operand.value, writers, key)
            dims = tuple(dim for index, dim in enumerate(operand.dims) if index not in uniform_dims)
            if has_flags and key in load_keys:
                read = FlagRead(reader, operand.value, tuple(writers), self._flag_bits[key], uniform_dims)
                value = next((value for value, each in self.flag_reads.items() if each == read), None)
                self.flag_reads[value := value or Value(read.result_type, reader)] = read
                origin = Literal(self.formulas.get_formula(Element.from_value(value, dims)), True)
            else:
                origin = Literal(self.formulas.build_unavailable(hash((reader, key)), dims), True)
            taints.append(taint._replace(origin=origin, conditions=()))
        return taints

    def _list_flags(self, writer: Op) -> list[tuple[_FlagKey, Taint]]:
        """Return the taints of the value that `writer` writes, each after the key of its flag."""
        axes = find_allocation_axes(self.flow, FloatFlow.get_written_buffers(writer)[0])
        hoist_formula, flags = functools.partial(self.formulas.hoist_formula, anchor=writer), []
        for taint in self._get_written_taints(writer):
            dims = {dim for literal in taint.literals for dim in literal.formula.dims}
            varying_axes = frozenset(axes[dim] for dim in dims) if axes and writer.name not in _INDEXED_OPS else None
            key = _FlagKey(
                taint.source.location, taint.is_zero, taint.is_from_dot, taint.may_be_discarded, varying_axes
            )
            flags.append((key, taint.map_formulas(hoist_formula)))
        return flags

    def _can_emit_flag(self, writer: Op, taint: Taint) -> bool:
        tensor = _get_written_tensor(writer)
        assert tensor
        return all(
            self.formulas.can_emit(each.formula, tensor.type, writer, may_convert=True) for each in taint.literals
        )

    def list_flag_conditions(self, writer: Op) -> FlagConditions:
        flags = ((key, taint) for key, taint in self._list_flags(writer) if key in self._flag_bits)
        return [(self._flag_bits[key], taint.literals) for key, taint in flags if self._can_emit_flag(writer, taint)]

    def _reserve_flag_buffer(self, reader: Op, buffer: Value, writers: list[Op], keys: Collection[_FlagKey]) -> bool:
        """Assign a bit to each of `keys`, and return whether a flag buffer can deliver them to `reader`."""
        if any(writer.name not in _FLAG_WRITES for writer in writers) or not reader.results:
            return False
        flags = ((writer, taint) for writer in writers for key, taint in self._list_flags(writer) if key in keys)
        if not all(self._can_emit_flag(writer, taint) for writer, taint in flags):
            return False
        views = [buffer, *(FloatFlow.get_written_buffers(writer)[0] for writer in writers)]
        allocations = self._flagged_allocations.union(*map(self._float_flow.find_allocations, views))
        # One more tile is reserved for the scratch memory of a reduction or a layout conversion.
        byte_count = sum(each.type.element_count * each.type.itemsize for each in (*allocations, buffer))
        bits = {key: bit for bit, key in enumerate(dict.fromkeys([*self._flag_bits, *keys]))}
        widths = {view.type.element.bits for view in views}
        is_possible = len(widths) == 1 and max(bits[key] for key in keys) < min(widths) - 1  # Not the sign bit.
        if is_possible := is_possible and byte_count <= get_spare_shared_bytes(self._kernel):
            self._flag_bits, self._flagged_allocations = bits, allocations
        return is_possible

    def _find_uniform_dims(self, reader: Op, buffer: Value, writers: list[Op], key: _FlagKey) -> tuple[int, ...]:
        """Return the dimensions of `buffer` along which the flag `key` is constant, and no write is narrower."""
        axes = find_allocation_axes(self.flow, buffer)
        if not axes or key.varying_axes is None or reader.name in _INDEXED_OPS:
            return ()
        views = (FloatFlow.get_written_buffers(writer)[0] for writer in writers)
        sizes = [
            dict(zip(find_allocation_axes(self.flow, view) or (), view.type.shape, strict=False)) for view in views
        ]
        return tuple(
            dim
            for dim, (axis, size) in enumerate(zip(axes, buffer.type.shape, strict=True))
            if axis not in key.varying_axes and all(each.get(axis, 1) >= size for each in sizes)
        )

    def _get_indexed_taints(self, source: Value, dims: Dims, axis: int, index: Formula | int) -> list[Taint]:
        """Return the taints of `source` at `index` along `axis`. `dims` has the other dimensions."""
        dim = _get_unused_dim((*dims, *(index.dims if isinstance(index, Formula) else ())))
        taints = self.get_taints(Element.from_value(source, (*dims[:axis], dim, *dims[axis:])))
        replace_indices = functools.partial(self.formulas.replace_indices, indices={dim: index})
        return [taint.map_formulas(replace_indices) for taint in taints]

    def _compute_join_taints(self, op: Op, element: Element) -> list[Taint]:
        *dims, joined_dim = element.dims
        assert joined_dim is not None
        first, second = (self.get_taints(Element.from_value(operand, dims)) for operand in op.operands)
        is_first = self.formulas.build_first_index_test(joined_dim)
        return [
            *(taint for taint in first if taint in second),
            *restrict_taints((taint for taint in first if taint not in second), [is_first]),
            *restrict_taints((taint for taint in second if taint not in first), [is_first.negate()]),
        ]

    def _compute_gather_taints(self, op: Op, element: Element) -> list[Taint]:
        axis, index = op.get_integer("axis"), Element.from_value(op.operands[1], element.dims)
        dims = element.dims[:axis] + element.dims[axis + 1 :]
        taints = self._get_indexed_taints(op.operands[0], dims, axis, self.formulas.build_index(index))
        return taints + [taint._replace(is_zero=False) for taint in self.get_taints(index)]

    def _compute_assembly_taints(self, op: Op, element: Element) -> list[Taint]:
        """Each result depends on each operand, unless the assembly is conditional or has several of both."""
        text = op.get_string("asm_string")
        is_conditional = bool(_CONDITIONAL_INSTRUCTIONS.search(text))
        preserves_zero = len(op.operands) == 1 and bool(_ZERO_PRESERVING_ASSEMBLY.fullmatch(text))
        may_discard = len(op.operands) > 1 and (is_conditional or len(op.results) > 1)
        return [
            taint._replace(
                is_zero=taint.is_zero and preserves_zero, may_be_discarded=taint.may_be_discarded or may_discard
            )
            for operand in element.get_operands(op)
            for taint in self.get_taints(operand)
        ]

    def _compute_dot_taints(self, op: Op, element: Element) -> list[Taint]:
        """A masked row of the left operand gives a row of zeros, and a masked column of the right one a column."""
        if op.name == "tt.dot_scaled" or len(element.dims) < 2:
            return []
        is_accumulator_ignored = any(flag.constant == 0 for flag in OpView(op).get_values("use_accumulator"))
        if not is_accumulator_ignored and get_constant(get_accumulator(op)) != 0:
            return []
        *batch, row, column = element.dims
        summed = _get_unused_dim(element.dims)
        operands = Element(op.operands[0], (*batch, row, summed)), Element(op.operands[1], (*batch, summed, column))
        taints = []
        for operand, other in (operands, operands[::-1]):
            own = self._get_operand_taints(*operand, op)
            whole = [taint for taint in own if all(summed not in each.formula.dims for each in taint.literals)]
            # A row that the other operand masks off is padding, as a query past the end of causal attention is.
            conditions = (each for each in self._find_load_conditions(other) if summed not in each.formula.dims)
            taints += restrict_taints(whole, conditions) if whole else []
        return [taint._replace(is_from_dot=True) for taint in taints]

    def _find_load_conditions(self, element: Element) -> list[Literal]:
        """Return the mask of the load from which elementwise ops compute `element`."""
        while (op := (element := _strip_buffers(element)).value.producer) and is_elementwise(op):
            element = max(element.get_operands(op), key=lambda each: len(set(each.dims) - {None}))
        is_loaded = op and op.has_trait(Trait.LOAD)
        return self.get_mask_conditions(MemoryOp(op).mask, element.dims) if op and is_loaded else []

    def _compute_loop_taints(self, loop: Op, element: Element) -> list[Taint]:
        """A result has the taints that every iteration gives it."""
        if element.value.type.has_pointers:
            return []
        update = self.flow.get_sources(element.value)[-1]
        if isinstance(update.owner, Block) and update.owner.parent is loop:  # The condition of a `while` forwards it.
            update = (self.flow.get_sources(update) or [update])[-1]
        return [
            taint for taint in self.get_taints(Element.from_value(update, element.dims)) if taint.is_invariant(loop)
        ]

    def _compute_choice_taints(self, op: Op, element: Element) -> list[Taint]:
        """An element is undefined if the chosen one is. That of a select is also undefined if its condition is."""
        condition, taints = Element.from_value(ConditionalOp(op).condition, element.dims), []
        choices = [Element.from_value(source, element.dims) for source in self.flow.get_sources(element.value)]
        for taint in self.get_taints(condition) if op.has_trait(Trait.SELECT) else ():
            taints.append(taint._replace(is_zero=all(self._is_zero(choice, taint) for choice in choices)))
        covered_origins = {taint.origin for taint in taints if not taint.conditions}
        for choice, is_true in zip(choices, (True, False), strict=True):
            if choice_taints := [taint for taint in self.get_taints(choice) if taint.origin not in covered_origins]:
                taints += restrict_taints(choice_taints, self.formulas.get_conjuncts(condition, is_true))
        return taints

    def _is_zero(self, element: Element, taint: Taint) -> bool:
        """Return whether `element` is zero where `taint` holds, if masked loads supply zeros."""
        matches = (each.is_zero for each in self.get_taints(element) if each.origin == taint.origin)
        return any(matches) or get_constant(element.value) == 0

    def split_reduced_taints(self, op: Op, result: Element) -> tuple[list[Taint], list[Taint]]:
        """Return the taints of the reduction `op` that cover whole rows, and those that vary along its axis."""
        value = get_reduced_value(op)
        if result.dims:
            axis, dims = op.get_integer("axis"), list(result.dims)
            # A number that none of the consumer's dimensions has. For identity `dims`, it is `axis` itself.
            reduced_dims = [axis if axis not in dims else max(dim or 0 for dim in dims) + 1]
            element_dims = [*dims[:axis], *reduced_dims, *dims[axis:]]
        else:
            reduced_dims = list(range(len(value.type.shape)))
            element_dims = list(reduced_dims)
        sizes = {dim: size for dim, size in zip(element_dims, value.type.shape, strict=True) if dim in reduced_dims}
        whole_rows, partial_rows = [], []
        for taint in self.get_taints(Element.from_value(value, element_dims)):
            formula = taint.origin.formula
            if not formula.dims.isdisjoint(sizes):
                partial_rows.append(taint)
                if not formula.dims <= set(sizes) and formula.is_index_arithmetic:  # A flat mask may cover whole rows.
                    endpoints = self.formulas.evaluate_at_endpoints(taint.origin, sizes)
                    taint = taint._replace(origin=Literal(self.formulas.build_arithmetic("andi", *endpoints), True))
            if all(literal.formula.dims.isdisjoint(sizes) for literal in taint.literals):
                whole_rows.append(taint)
        return whole_rows, partial_rows

    def _compute_swap_taints(self, op: Op, element: Element, axis: int) -> list[Taint]:
        dim = element.dims[axis]
        assert dim is not None
        swapped_index = self.formulas.build_arithmetic("xori", self.formulas.get_index(dim), 1)
        dims = element.dims[:axis] + element.dims[axis + 1 :]
        return self._get_indexed_taints(op.operands[0], dims, axis, swapped_index)

    def _compute_reshape_taints(self, op: Op, element: Element) -> list[Taint]:
        source = op.operands[0]
        source_sizes, sizes = ([size for size in value.type.shape if size > 1] for value in (source, op.result))
        if source_sizes == sizes and not op.get_flag("allow_reorder"):
            dims = (dim for dim, size in zip(element.dims, op.result.type.shape, strict=True) if size > 1)
            source_dims = [next(dims) if size > 1 else None for size in source.type.shape]
            return self.get_taints(Element.from_value(source, source_dims))
        if op.get_flag("allow_reorder") or is_sort_input(self.flow, op):
            return []
        indices = self.formulas.build_source_indices(op, element.dims)
        replace_indices = functools.partial(self.formulas.replace_indices, indices=indices)
        return [taint.map_formulas(replace_indices) for taint in self.get_taints(Element.from_value(source))]

    def _find_nonzero_conditions(self, factor: Element) -> list[Literal]:
        """Return conditions that hold wherever `factor` is not zero, because it was masked with zeros."""
        factor = _strip_casts(factor)
        if factor.value.type.element == I1:
            return self.formulas.get_conjuncts(factor)
        op = factor.value.producer
        if op and op.has_trait(Trait.SELECT) and get_constant(ConditionalOp(op).false_value) == 0:
            return self.get_mask_conditions(ConditionalOp(op).condition, factor.dims)
        if op and op.has_trait(Trait.LOAD) and (other := MemoryOp(op).other) and get_constant(other) == 0:
            return self.get_mask_conditions(MemoryOp(op).mask, factor.dims)
        return []

    @staticmethod
    def _is_data(addend: Element, taint: Taint) -> bool:
        """Return whether `addend` has its own value for each element that `taint` tells apart."""
        addend = _strip_casts(addend)
        op, is_float = addend.value.producer, addend.value.type.element.kind is Kind.FLOAT
        is_loaded_or_computed = get_constant(addend.value) is None if is_float else op and op.has_trait(Trait.LOAD)
        return bool(is_loaded_or_computed) and taint.origin.formula.dims <= set(addend.dims)

    def _compute_elementwise_taints(self, op: Op, element: Element) -> list[Taint]:
        operands = element.get_operands(op)
        taints_by_operand = list(map(self.get_taints, operands))
        taints = [Taint(op, self.formulas.get_zero_test(operands[1]), (), False)] if op in self._sources else []
        for index, own_taints in enumerate(taints_by_operand):
            other, other_taints = operands[index - 1], taints_by_operand[index - 1]
            if own_taints and op.name in ("arith.mulf", "arith.muli", "arith.andi"):
                own_taints = restrict_taints(own_taints, self._find_nonzero_conditions(other))
            elif own_taints and op.name == "arith.ori" and element.value.type.element == I1:
                conditions = self.formulas.get_conjuncts(other, is_true=False)
                own_taints = restrict_taints(
                    own_taints, (each for each in conditions if each.formula.is_index_arithmetic)
                )
            for taint in own_taints:
                matches = [each.is_zero for each in other_taints if each.origin == taint.origin]
                if op.name in ADDITIONS:
                    if taint.is_zero and not matches and self._is_data(other, taint):
                        # The sum is undefined only where both addends are. Nonzero taints remain in any case.
                        origins = {each.origin for each in own_taints}
                        for each in other_taints if index == 0 else ():
                            if each.is_zero and each.origin not in origins:
                                taints += restrict_taints([taint], each.literals)
                        continue
                    is_zero = taint.is_zero and self._is_zero(other, taint)
                elif op.name.startswith(("arith.max", "arith.min")):
                    is_zero = taint.is_zero and self._is_zero(other, taint)
                elif _ZERO_PRESERVING_OPS.fullmatch(op.name):
                    is_zero = taint.is_zero or any(matches)
                else:
                    is_zero = taint.is_zero and not index and "div" in op.name
                taints.append(taint._replace(is_zero=is_zero))
        return taints
