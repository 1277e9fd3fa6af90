"""Determines which threads use their replica of a loaded element.

A layout replicates an element when several threads hold it. The replica bits of an access are the bits of the thread id
in which those threads differ.
"""

from collections import defaultdict
from collections.abc import Callable

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.memory_accesses import PointerAccess, get_access
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.ir.types import Kind

_CROSS_THREAD_OPS = ("tt.dot", "ttng.warp_group_dot")


class ReplicaAnalysis:
    def __init__(self, flow: Flow, get_replica_bits: Callable[[PointerAccess], int]) -> None:
        self._get_replica_bits, self._users = get_replica_bits, flow.users
        self._receivers: dict[Value, list[Value]] = defaultdict(list)
        for op in flow.module.top.walk():
            for value in (*op.results, *(arg for region in op.regions for block in region for arg in block.args)):
                for source in flow.get_sources(value):
                    self._receivers[source].append(value)

    def find_unused_replica_bits(self, load: PointerAccess) -> int:
        """Return the replica bits of `load` that are zero in every thread whose replica can affect memory."""
        bits, worklist, seen = self._get_replica_bits(load), list(load.op.results), set(load.op.results)
        if not bits or not load.op.has_trait(Trait.LOAD):
            return bits
        for value in worklist:
            affected = [op for user in self._users[value] for op in self._get_affected_ops(user, value)]
            for op in affected:
                access = get_access(op)
                if isinstance(access, PointerAccess) and op.has_trait(Trait.STORE, Trait.ATOMIC):
                    bits &= self._get_replica_bits(access)
                elif op.name in _CROSS_THREAD_OPS or any(
                    other.type.kind is Kind.MEMDESC for other in (*op.operands, *op.results)
                ):
                    return 0
            discovered = {*self._receivers[value], *(result for op in affected for result in op.results)} - seen
            seen |= discovered
            worklist += discovered
        return bits

    @staticmethod
    def _get_affected_ops(user: Op, value: Value) -> list[Op]:
        """Return the ops that `value` affects through `user`. A control operand affects its whole branch or loop."""
        if not user.control_operands:
            return [user]
        if value not in user.control_operands:
            return []
        return list((user if user.regions else next(user.iter_ancestors())).walk())
