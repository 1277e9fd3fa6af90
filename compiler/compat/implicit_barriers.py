"""Detection of the barriers that Triton inserts while lowering TTGIR.

They differ by release, so they are read from a lowered copy of the kernel.
"""

import enum
import re
from collections import defaultdict

from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.compat.lowering import iter_lowered_instructions
from tritonkit.compiler.ir.nodes import Module, Op
from tritonkit.compiler.ir.ops import Trait


class BarrierKind(enum.Enum):
    """A kind of barrier. Each value is a regular expression that matches its instruction in the LLVM dialect."""

    WARPS = r"(nvvm|rocdl(\.s)?)\.barrier0?\b|\bbar(rier)?(\.cta)?\.sync"
    LANES = r"bar\.warp\.sync"
    CLUSTER = r"nvvm\.cluster\.arrive(?!\.relaxed)"
    MBARRIER_INIT = r"fence\.mbarrier_init"


_ESCAPED_SPACE = re.compile(r"\\0[9A]")  # A tab or a newline in inline assembly. It hides the word boundary after it.
_MEMORY_ACCESS = re.compile(
    r"\b(llvm\.(load|store|atomicrmw|cmpxchg)|(ld|st|atom|red|cp|mbarrier|tcgen05)\.|(ld|st)matrix)"
)


type BarriersByOp = dict[int, set[tuple[BarrierKind, bool]]]


def _find_merged_barriers(module: Module, barriers: BarriersByOp, lowered_indices: set[int]) -> BarriersByOp:
    """Return the barriers of the atomics and barrier ops that have no instructions of their own.

    Lowering merges identical blocks, such as the poll before a spin loop and the one in it, and keeps one location.
    """

    def get_signature(op: Op) -> object:
        return op.name, op.properties, [value.type for value in (*op.operands, *op.results)]

    ops = {index: op for index, op in enumerate(module.top.walk()) if op.has_trait(Trait.ATOMIC, Trait.BARRIER)}
    merged_barriers = {}
    for index in ops.keys() - lowered_indices:
        equal_indices = [n for n in ops.keys() & lowered_indices if get_signature(ops[n]) == get_signature(ops[index])]
        equal_indices = [n for n in equal_indices if ops[n].operands == ops[index].operands] or equal_indices
        if equal_indices:
            merged_barriers[index] = set.intersection(*(barriers.get(n, set()) for n in equal_indices))
    return merged_barriers


@cache_per_kernel
def find_implicit_barriers(kernel: Kernel) -> BarriersByOp:
    """Return the barriers that lowering inserts for each op, keyed by the op's index in walk order.

    Each barrier is a pair of its kind and whether it follows the op's first memory access.
    """
    barriers, ops_with_access = defaultdict(set), set()
    for op_index, escaped_text in iter_lowered_instructions(kernel):
        instruction = _ESCAPED_SPACE.sub(" ", escaped_text)
        kind = next((kind for kind in BarrierKind if re.search(kind.value, instruction)), None)
        if op_index is None or not (kind or _MEMORY_ACCESS.search(instruction)):
            continue
        if kind:
            barriers[op_index].add((kind, op_index in ops_with_access))
        else:
            ops_with_access.add(op_index)
    return dict(barriers) | _find_merged_barriers(kernel.module, barriers, ops_with_access | barriers.keys())
