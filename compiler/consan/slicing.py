"""Slices a kernel to its events and the scalar code that controls them, which is cheap enough to run on the host."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.memory_accesses import Access, AccessKind, PointerAccess, find_accesses, get_access
from tritonkit.compiler.analysis.pointer_provenance import (
    UNKNOWN_ORIGIN,
    compute_pointer_origins,
    find_descriptor_creator,
    get_access_origins,
)
from tritonkit.compiler.consan.event_lowering import EVENT_PREFIX
from tritonkit.compiler.ir.nodes import Block, Module, Op, Value
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.ir.types import I1, Kind

PLACEHOLDER_OP = "ub.poison"
_READ_EVENT, _WRITE_EVENT = EVENT_PREFIX + "read", EVENT_PREFIX + "write"
_STRUCTURAL_TRAITS = (Trait.CONTAINER, Trait.CALL)


def get_control_operands(op: Op) -> list[Value]:
    """Return the operands that determine what `op` does, excluding those that it only forwards."""
    is_terminator = op.parent and op is op.parent.ops[-1] and not _is_in_combiner(op)
    if op.control_operands or op.has_trait(*_STRUCTURAL_TRAITS) or is_terminator:
        return op.control_operands
    return op.operands


def _is_in_combiner(op: Op) -> bool:
    """Return whether `op` is directly inside a non-control-flow region, such as a reduction's combiner."""
    return not next(op.iter_ancestors()).has_trait(*_STRUCTURAL_TRAITS)


class Slice:
    """The backward slice from a module's events, applied to the module in place.

    Dead ops are deleted, or become `PLACEHOLDER_OP` if their results are still forwarded, so control flow keeps its
    structure.
    """

    def __init__(self, module: Module) -> None:
        self.module, self.flow = module, Flow(module)
        self.live_ops: dict[Op, None] = {}
        self.live_values: set[Value] = set()
        self._origins = compute_pointer_origins(self.flow)
        self._stores = [access for access in find_accesses(module) if access.kind is not AccessKind.LOAD]
        self._worklist: list[Op | Value] = [
            op for op in module.top.walk() if op.name.startswith(EVENT_PREFIX) or op.successors
        ]
        # A stored value is live only if a live read has the same element type, so detach it until then.
        self._detached_values = {
            op: op.operands.pop()
            for op in module.top.walk()
            if op.name == _WRITE_EVENT and op.operands[1:] and op.operands[1].type != I1
        }
        while self._worklist:
            item = self._worklist.pop()
            if isinstance(item, Op):
                self._mark_op_live(item)
            else:
                self._mark_value_live(item)
        self.required_disjoint_pairs = self._find_required_disjoint_pairs()
        for op in list(module.top.walk()):
            self._prune_op(op)
        used_values = {operand for op in module.top.walk() for operand in op.operands}
        for block in {op.parent for op in module.top.walk() if op.parent}:
            block.ops = [op for op in block.ops if op.name != PLACEHOLDER_OP or not used_values.isdisjoint(op.results)]

    @property
    def writes_memory(self) -> bool:
        """Whether the slice writes global memory, so that one program may affect another's control flow."""
        return any(store.op in self.live_ops for store in self._stores)

    @property
    def uses_buffers(self) -> bool:
        ops = (op for op in self.live_ops if not op.has_trait(*_STRUCTURAL_TRAITS))
        return any(value.type.kind is Kind.MEMDESC for op in ops for value in op.operands)

    def _find_required_disjoint_pairs(self) -> list[tuple[int, int]]:
        """Return the argument pairs that must not overlap: the slice reads one, and omits writes to the other."""

        def collect_origins(accesses: Iterable[Access]) -> set[int]:
            origin_sets = (get_access_origins(self.flow, self._origins, access) or () for access in accesses)
            return set(itertools.chain.from_iterable(origin_sets)) - {UNKNOWN_ORIGIN}

        read_origins = collect_origins(access for op in self.live_ops if (access := get_access(op)) and op.results)
        return list(
            itertools.product(
                read_origins, collect_origins(store for store in self._stores if store.op not in self.live_ops)
            )
        )

    def find_aliasing_stores(self, pointer: Value) -> list[Op]:
        """Return the stores and atomics of this kernel that may alias `pointer`."""
        origins = self._origins[pointer]

        def may_alias(other: Value) -> bool:
            return bool(origins & self._origins[other]) or UNKNOWN_ORIGIN in origins | self._origins[other]

        return [store.op for store in self._stores if isinstance(store, PointerAccess) and may_alias(store.pointer)]

    def _mark_op_live(self, op: Op) -> None:
        if op in self.live_ops:
            return
        self.live_ops[op] = None
        self._worklist += [*get_control_operands(op), *op.iter_ancestors()]
        if op.has_trait(Trait.WHILE):
            self._worklist.append(op.get_body().ops[-1])
        elif op.has_trait(Trait.FUNCTION):
            self._worklist += [
                call
                for call in self.module.top.walk()
                if call.has_trait(Trait.CALL) and self.module.get_callee(call) is op
            ]
        elif not op.has_trait(*_STRUCTURAL_TRAITS):
            self._worklist += op.walk()
        if isinstance(access := get_access(op), PointerAccess) and op.results:
            self._worklist += self.find_aliasing_stores(access.pointer)

    def _mark_value_live(self, value: Value) -> None:
        if value in self.live_values:
            return
        self.live_values.add(value)
        self._worklist += [
            *self.flow.get_sources(value),
            value.owner.parent if isinstance(value.owner, Block) else value.owner,
        ]
        self._worklist += filter(None, [find_descriptor_creator(value)])
        if value.producer and value.producer.name == _READ_EVENT:
            for write in [
                op for op, stored in self._detached_values.items() if stored.type.element == value.type.element
            ]:
                write.operands.append(self._detached_values.pop(write))
                self._worklist.append(write.operands[-1])

    def _prune_op(self, op: Op) -> None:
        if op.name == _READ_EVENT and op.results and op.result not in self.live_values:
            op.properties["discarded"] = ""
        is_structural = op.has_trait(Trait.FUNCTION, Trait.WORKER_PARTITIONS)
        if op in self.live_ops or is_structural or not op.parent or op is op.parent.ops[-1]:
            return
        op.name, op.operands, op.regions, op.properties, op.attributes = PLACEHOLDER_OP, [], [], {}, {}
