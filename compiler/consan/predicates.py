"""Finds the predicate stored in a TDM descriptor, so that the replay does not need to evaluate descriptors."""

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.ir.nodes import Value
from tritonkit.compiler.ir.ops import TransferOp
from tritonkit.compiler.ir.portable import UPDATE_DESCRIPTOR


def _get_predicate_or_sources(flow: Flow, descriptor: Value) -> tuple[list[Value], list[Value]]:
    """Return ([predicate], []) if the producer of `descriptor` sets one, else ([], source descriptors)."""
    op = descriptor.producer
    if op and op.name == UPDATE_DESCRIPTOR:
        update = TransferOp(op)
        return ([update.predicate], []) if update.predicate else ([], [update.descriptor])
    return [], flow.get_sources(descriptor)


def find_tdm_predicate(flow: Flow, descriptor: Value) -> Value | None:
    """Return the predicate of `descriptor`, or None if it is always true."""
    descriptors, is_direct = [descriptor], True
    for current in descriptors:
        predicate, sources = _get_predicate_or_sources(flow, current)
        if predicate and predicate[0].constant != 1:
            if not is_direct:
                raise UnsupportedKernel("a TDM descriptor carries its predicate through a loop or a branch")
            return predicate[0]
        is_direct = is_direct and not flow.get_sources(current)
        descriptors += [source for source in sources if source not in descriptors]
    return None
