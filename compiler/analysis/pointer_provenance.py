"""Determines the origins of each pointer and descriptor: the kernel arguments that it may be derived from."""

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.memory_accesses import Access, PointerAccess
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import SourceOp, TensorMapCreateOp, Trait
from tritonkit.compiler.ir.types import Kind

UNKNOWN_ORIGIN = -1
"""The origin of a pointer that was loaded from memory or cast from an integer."""

Origins = frozenset[int]


def find_descriptor_creator(descriptor: Value) -> Op | None:
    """Return the `ttng.tensormap_create` op that initialized `descriptor`, or None if there is none in its block."""
    op = descriptor.producer
    if not op or op.name != "ttng.reinterpret_tensor_descriptor" or not op.parent:
        return None
    preceding_ops = reversed(op.parent.ops[: op.parent.ops.index(op)])
    creators = (other for other in preceding_ops if other.name == "ttng.tensormap_create")
    return next((other for other in creators if TensorMapCreateOp(other).address is SourceOp(op).source), None)


def compute_pointer_origins(flow: Flow) -> dict[Value, Origins]:
    """Return the origins of every value, as argument indices.

    A descriptor that the kernel creates has `UNKNOWN_ORIGIN` here; `get_access_origins` resolves it to the origins of
    its base pointer.
    """
    argument_indices = {arg: index for index, arg in enumerate(flow.module.kernel.get_body().args)}

    def compute_origins(value: Value, operands: list[Origins]) -> Origins:
        op = value.producer
        if not value.type.has_pointers and value.type.kind is not Kind.DESCRIPTOR:
            return frozenset()
        if value in argument_indices:
            return frozenset([argument_indices[value]])
        if op and op.has_trait(Trait.PRESERVES_ORIGIN):
            return frozenset().union(*operands)
        return frozenset() if op and op.name == "ub.poison" else frozenset([UNKNOWN_ORIGIN])

    return flow.solve(compute_origins, lambda _, left, right: left | right)


def get_access_origins(flow: Flow, pointer_origins: dict[Value, Origins], access: Access) -> Origins | None:
    """Return the origins of the address of `access`, or None for a descriptor whose shape cannot be determined."""
    if isinstance(access, PointerAccess):
        return pointer_origins[access.pointer]
    origins: Origins = frozenset()
    for root in flow.find_roots(access.descriptor):
        creator = find_descriptor_creator(root)
        if not creator and UNKNOWN_ORIGIN in pointer_origins[root]:
            return None
        origins |= pointer_origins[TensorMapCreateOp(creator).base if creator else root]
    return origins
