"""Finds the shared buffers whose unwritten elements a product may read, because the values show if that has an effect.

A tile is often *padded*: only its first rows or columns are written, and the results for the others are discarded.
GSan fills such a buffer with NaNs, so that a result which depends on the padding is reported where it is stored. For
any other buffer, ConSan reports the read itself.
"""

import itertools
import re

from tritonkit.compiler.analysis.clusters import Cluster
from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.memory_accesses import TileAccess, get_access
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.ops import MemoryOp, OpView, Trait
from tritonkit.compiler.ir.types import Kind

_NAN_ABSORBING_OPS = re.compile(r"arith\.((max|min)numf|cmpf|fpto[su]i)|tt\.clampf")
_PRODUCT_RESULT_OPS = ("ttng.warp_group_dot", "ttng.tmem_load")


def _absorbs_nan(op: Op) -> bool:
    return not op.has_trait(Trait.CONTAINER) and any(_NAN_ABSORBING_OPS.fullmatch(each.name) for each in op.walk())


def _may_store_absorbed_nan(flow: Flow) -> bool:
    """Return whether a stored value depends on a product or a buffer only through ops that map NaN to a number."""
    stores = (
        op for op in flow.module.top.walk() if op.has_trait(Trait.STORE, Trait.ATOMIC) or op.name == "ttg.local_store"
    )
    for value in (value for op in stores for value in MemoryOp(op).get_values("value")):
        all_inputs, propagated_inputs = (
            {each.producer.name for each in values if each.producer}
            for values in (flow.find_data_dependencies([value]), flow.find_data_dependencies([value], _absorbs_nan))
        )
        if not (all_inputs - propagated_inputs).isdisjoint((*_PRODUCT_RESULT_OPS, "ttg.local_load")):
            return True
    return False


def _may_start_asynchronous_access(op: Op) -> bool:
    return any(
        isinstance(get_access(each), TileAccess)
        or each.has_trait(Trait.ASYNC_COPY, Trait.CALL)
        or OpView(each).get_values("accumulator")
        for each in op.walk()
    )


def find_paddable_allocations(flow: Flow) -> list[Op]:
    """Return the allocations of floats that can be filled with NaNs, if every NaN from a product reaches the stores.

    They precede all asynchronous accesses, which could still be using the same bytes as part of an earlier buffer.
    """
    prologue = itertools.takewhile(lambda op: not _may_start_asynchronous_access(op), flow.module.kernel.get_body().ops)
    allocations = [
        op
        for op in prologue
        if op.name == "ttg.local_alloc" and not op.operands and op.result.type.element.kind is Kind.FLOAT
    ]
    return allocations if allocations and Cluster(flow.module).size == 1 and not _may_store_absorbed_nan(flow) else []
