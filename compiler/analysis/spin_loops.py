"""Analyzes loops that wait for other programs: what their exit depends on, and how race detection treats their polls.

A poll is an atomic or a volatile load, which can observe another program's write when it is repeated.
"""

import enum
import functools
from collections.abc import Iterable

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.memory_accesses import AccessKind, PointerAccess, find_accesses, get_access
from tritonkit.compiler.analysis.pointer_provenance import UNKNOWN_ORIGIN, Origins, compute_pointer_origins
from tritonkit.compiler.analysis.synchronization import has_iteration_counter, is_polling_op
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Block, Op, Value
from tritonkit.compiler.ir.ops import MemoryOp, SourceOp, Trait, WhileOp
from tritonkit.compiler.ir.types import get_integer_type

# Values of the `atomic_rmw_op` attribute.
_AND, _OR, _XOR, _ADD, _FLOAT_ADD, _MAX, _MIN, _UNSIGNED_MAX, _UNSIGNED_MIN, _EXCHANGE = range(1, 11)
_IDEMPOTENT_UPDATES = {
    _AND: "andi",
    _OR: "ori",
    _MAX: "maxsi",
    _MIN: "minsi",
    _UNSIGNED_MAX: "maxui",
    _UNSIGNED_MIN: "minui",
}


class PollKind(enum.Enum):
    FLAG_READ = enum.auto()
    """Reads one address until the loop exits. Repeating it has no effect, so it cannot race."""
    RETRIED_UPDATE = enum.auto()
    """For example a lock acquisition. An attempt that leaves memory unchanged is a `FLAG_READ`; any other is atomic."""
    ATOMIC_READ = enum.auto()
    """A volatile load in a loop, or a compare-and-swap loop's initial load. It races with non-atomic stores only."""


def _is_inside(value: Value, loop: Op) -> bool:
    op = value.owner.parent if isinstance(value.owner, Block) else value.owner
    return (op is loop and not value.producer) or loop in op.iter_ancestors()


def _strip_casts(pointer: Value) -> Value:
    while pointer.producer and pointer.producer.has_trait(Trait.BITCAST, Trait.LAYOUT_ONLY):
        pointer = SourceOp(pointer.producer).source
    return pointer


def is_read_only(op: Op) -> bool:
    """Return whether the global access `op` never changes memory."""
    if op.has_trait(Trait.COMPARE_AND_SWAP):
        return MemoryOp(op).expected is MemoryOp(op).value
    if op.name == "tt.atomic_rmw":
        return op.get_integer("atomic_rmw_op") in (_OR, _XOR, _ADD) and MemoryOp(op).value.constant == 0
    access = get_access(op)
    return op.name in ("tt.atomic_load", "tt.atomic_poll") or bool(access and access.kind is AccessKind.LOAD)


def _is_idempotent(op: Op) -> bool:
    rmw_op = op.get_integer("atomic_rmw_op")
    return (
        is_read_only(op) or op.has_trait(Trait.COMPARE_AND_SWAP) or rmw_op == _EXCHANGE or rmw_op in _IDEMPOTENT_UPDATES
    )


def _reads_hidden_state(op: Op) -> bool:
    """Return whether `op` reads a special register, such as a clock, or shared or tensor memory."""
    return "%" in op.get_string("asm_string") or op.name in ("ttg.local_load", "ttng.tmem_load", "consan.read")


def emit_updated_value(builder: Builder, op: Op) -> Value:
    """Emit the value that the integer atomic update `op` left in memory, computed from its result."""
    if op.has_trait(Trait.COMPARE_AND_SWAP):
        return builder.select(builder.compare("eq", op.result, MemoryOp(op).expected), MemoryOp(op).value, op.result)
    combine = (_IDEMPOTENT_UPDATES | {_XOR: "xori", _ADD: "addi"}).get(op.get_integer("atomic_rmw_op"))
    return builder.arith(combine, op.result, MemoryOp(op).value) if combine else MemoryOp(op).value


def emit_changed_memory(builder: Builder, op: Op) -> Value:
    """Emit the mask of the elements that the `RETRIED_UPDATE` `op` changed, computed from its result."""
    integer_type = get_integer_type(op.result.type.element.bits)
    old, operand, *other_operands = (
        builder.cast("tt.bitcast", value, integer_type)
        for value in (op.result, *MemoryOp(op).get_values("expected", "value"))
    )
    if op.has_trait(Trait.COMPARE_AND_SWAP):
        return builder.and_optional(builder.compare("eq", old, operand), builder.compare("ne", old, other_operands[0]))
    combine = _IDEMPOTENT_UPDATES.get(op.get_integer("atomic_rmw_op"))
    return builder.compare("ne", old, builder.arith(combine, old, operand) if combine else operand)


class SpinLoops:
    """The exit conditions and polls of all `scf.while` loops of a module."""

    def __init__(self, flow: Flow) -> None:
        self._flow, self._accesses = flow, find_accesses(flow.module)
        loops = [op for op in flow.module.top.walk() if op.has_trait(Trait.WHILE)]
        self._exit_dependencies = {loop: self._find_inputs(loop, [WhileOp(loop).condition]) for loop in loops}

    def _find_inputs(self, loop: Op, values: Iterable[Value]) -> set[Value]:
        """Return the data and control dependencies of `values` that are defined in `loop` or in its callees."""
        functions = [self._flow.module.get_callee(op) for op in loop.walk() if op.has_trait(Trait.CALL)]
        inputs = self._flow.find_dependencies(values)
        return {value for value in inputs if any(_is_inside(value, outer) for outer in (loop, *functions))}

    def _is_invariant(self, value: Value, loop: Op) -> bool:
        inputs = (
            dependency for dependency in self._flow.find_data_dependencies([value]) if _is_inside(dependency, loop)
        )
        return all(
            dependency.producer and not dependency.producer.regions and not get_access(dependency.producer)
            for dependency in inputs
        )

    def get_exit_condition_reads(self, loop: Op) -> list[Op]:
        """Return the loads and atomics in `loop` whose results its exit condition depends on."""
        return self._get_reads(self._exit_dependencies[loop])

    def _get_reads(self, values: set[Value]) -> list[Op]:
        return [
            access.op
            for access in self._accesses
            if access.op.name.startswith("tt.") and not values.isdisjoint(access.op.results)
        ]

    def _find_state_inputs(self, loop: Op) -> set[Value]:
        """Return the values that can end `loop` or a loop of another program.

        A counter that is only carried, or stored to memory that no loop polls, is excluded.
        """
        origins = self._origins
        polled_origins = {
            origin
            for polling_loop in self._exit_dependencies
            for op in self.get_exit_condition_reads(polling_loop)
            for origin in origins[MemoryOp(op).pointer]
        }

        def has_effect(op: Op) -> bool:
            if (access := get_access(op)) is None:
                return op.has_trait(Trait.CALL) or op.name.startswith(("tt.assert", "consan.", "ttng.", "ttg.local_"))
            written_origins = origins[MemoryOp(op).address]
            return access.kind is not AccessKind.LOAD and bool(
                polled_origins & written_origins or UNKNOWN_ORIGIN in polled_origins | written_origins
            )

        effects = [op for op in loop.walk() if has_effect(op)]
        roots = [value for op in effects for value in (*op.operands, *self._flow.get_control_operands(op))]
        return self._exit_dependencies[loop] | self._find_inputs(loop, roots)

    @functools.cached_property
    def _origins(self) -> dict[Value, Origins]:
        return compute_pointer_origins(self._flow)

    def get_state(self, loop: Op) -> list[Value] | None:
        """Return the loop-carried variables that affect progress. None if a clock or shared memory can end `loop`."""
        inputs = self._find_state_inputs(loop)
        if any(_reads_hidden_state(value.producer) for value in inputs if value.producer):
            return None
        return [value for value in loop.get_body().args if value in inputs]

    def get_state_reads(self, loop: Op) -> list[Op]:
        """Return the loads and atomics in `loop` that affect progress."""
        return self._get_reads(self._find_state_inputs(loop))

    @functools.cached_property
    def unbounded_loops(self) -> dict[Op, Op]:
        """The loops that only another program can end, each mapped to one of its polls.

        Apart from its polls, such a loop writes only to loop-invariant scalar addresses.
        """
        loops = {}
        for loop in self._exit_dependencies:
            exit_polls = [
                op for op in self.get_exit_condition_reads(loop) if is_polling_op(op) and loop in op.iter_ancestors()
            ]
            other_accesses = (
                access
                for access in self._accesses
                if loop in access.op.iter_ancestors() and access.op not in exit_polls
            )
            writes_only_invariant_scalars = all(
                isinstance(access, PointerAccess)
                and not access.pointer.type.shape
                and self._is_invariant(access.pointer, loop)
                for access in other_accesses
                if access.kind is not AccessKind.LOAD
            )
            is_waiting = exit_polls and all(map(_is_idempotent, exit_polls))
            if is_waiting and writes_only_invariant_scalars and not has_iteration_counter(self._flow, loop):
                loops[loop] = exit_polls[0]
        return loops

    def classify_polls(self) -> dict[Op, PollKind]:
        """Return the accesses that race detection treats as a `PollKind` instead of as their `AccessKind`."""
        kinds = {access.op: PollKind.FLAG_READ for access in self._accesses if access.op.name == "tt.atomic_poll"}
        flag_pointers, cas_initial_loads = set[Value](), set[Op]()
        for op in (access.op for access in self._accesses if is_polling_op(access.op) and access.op not in kinds):
            if not (loop := next((outer for outer in op.iter_ancestors() if outer in self._exit_dependencies), None)):
                continue
            pointer = _strip_casts(MemoryOp(op).pointer)
            if op in self.get_exit_condition_reads(loop) and self._is_invariant(pointer, loop) and _is_idempotent(op):
                kinds[op] = PollKind.FLAG_READ if is_read_only(op) else PollKind.RETRIED_UPDATE
                flag_pointers.add(pointer)
            elif op.has_trait(Trait.LOAD):
                kinds[op] = PollKind.ATOMIC_READ
            if op.has_trait(Trait.COMPARE_AND_SWAP):
                sources = filter(
                    None, (value.producer for value in self._flow.find_data_dependencies([MemoryOp(op).expected]))
                )
                cas_initial_loads |= {
                    load
                    for load in sources
                    if load.has_trait(Trait.LOAD) and _strip_casts(MemoryOp(load).pointer) is pointer
                }
        for op in (
            access.op for access in self._accesses if access.op.has_trait(Trait.LOAD) and access.op not in kinds
        ):
            is_first_poll = any(
                op.result in self._flow.find_data_dependencies([WhileOp(loop).condition])
                for loop in self._exit_dependencies
            )
            if op in cas_initial_loads:
                kinds[op] = PollKind.ATOMIC_READ
            elif op.get_flag("isVolatile") and is_first_poll and _strip_casts(MemoryOp(op).pointer) in flag_pointers:
                kinds[op] = PollKind.FLAG_READ
        return kinds
