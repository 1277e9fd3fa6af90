"""Finds the loads that read only what their own program has stored.

A write to those bytes by another program also conflicts with that store, which is reported as a warning if the values
are equal and as an error otherwise. Such a load therefore needs no entry in the shadow cell.
"""

from collections.abc import Sequence

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.memory_accesses import Access, AccessKind, PointerAccess
from tritonkit.compiler.analysis.partitions import may_repeat
from tritonkit.compiler.analysis.synchronization import is_polling_op
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import Trait

_PROGRAM_DEPENDENT_OPS = ("tt.get_program_id", "tt.elementwise_inline_asm", "tt.extern_elementwise")


def _get_enclosing_range(store: Op, load: Op) -> list[Op]:
    """Return the ops of the innermost common block, from the ancestor of `store` to the ancestor of `load`.

    The result is empty if `store` does not come first, or if an op in the range may synchronize with other programs.
    """
    store_ancestors = {op.parent: op for op in (store, *store.iter_ancestors())}
    last = next(op for op in (load, *load.iter_ancestors()) if op.parent in store_ancestors)
    ops = last.parent.ops if last.parent and not last.has_trait(Trait.FUNCTION) else []
    between = ops[ops.index(store_ancestors[last.parent]) : ops.index(last) + 1] if ops else []
    may_synchronize = any(is_polling_op(inner) or inner.has_trait(Trait.CALL) for op in between for inner in op.walk())
    return between if len(between) > 1 and not may_synchronize else []


def _is_same_in_all_programs(flow: Flow, values: Sequence[Value]) -> bool:
    producers = filter(None, (value.producer for value in flow.find_dependencies(values)))
    return not any(op.name in _PROGRAM_DEPENDENT_OPS or is_polling_op(op) for op in producers)


def _is_covered_by_store(store: PointerAccess, load: PointerAccess) -> bool:
    if store.pointer is not load.pointer or store.mask not in (None, load.mask):
        return False
    return _get_enclosing_range(store.op, load.op)[:1] == [store.op]


def _is_preceded_in_all_programs(flow: Flow, store: Access, load: PointerAccess) -> bool:
    """Return whether all programs that reach `load` have executed `store` at the same addresses, then a barrier."""
    if not isinstance(store, PointerAccess) or store.kind is not AccessKind.STORE:
        return False
    ops = _get_enclosing_range(store.op, load.op)
    if not any(op.has_trait(Trait.BARRIER) for op in ops) or may_repeat(ops[0]):
        return False
    conditions = set(flow.get_control_operands(store.op)) - set(flow.get_control_operands(ops[0]))
    return _is_same_in_all_programs(flow, [store.pointer, *filter(None, [store.mask]), *conditions])


def is_redundant_load(flow: Flow, load: Access, group_accesses: Sequence[Access]) -> bool:
    """Return whether `load` needs no shadow entry. `group_accesses` has every access that may alias it."""
    if not isinstance(load, PointerAccess) or not load.op.has_trait(Trait.LOAD):
        return False
    writes = [access for access in group_accesses if access.kind is not AccessKind.LOAD]
    stores = (access for access in writes if isinstance(access, PointerAccess) and access.kind is AccessKind.STORE)
    if any(_is_covered_by_store(store, load) for store in stores):
        return True
    return bool(writes) and all(_is_preceded_in_all_programs(flow, write, load) for write in writes)
