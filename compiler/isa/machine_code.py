"""Computes the static costs of a compiled kernel from its disassembly, for either vendor."""

import functools
from typing import Any

from tritonkit.compiler.compat.disassembly import disassemble_kernel, is_amd
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.compat.targets import DEFAULT_TARGET, TARGETS
from tritonkit.compiler.ir.locations import SourceLine
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.syntax import quote
from tritonkit.compiler.isa import amdgcn, sass
from tritonkit.compiler.isa.costs import Costs
from tritonkit.compiler.runtime.variants import get_max_shared_bytes


def compute_costs(kernel: Kernel, compiled: Any) -> Costs:
    """Return the costs of `compiled`, which is `kernel.compiled` or a variant of it."""

    @functools.cache
    def locate_line(call_stack: tuple[SourceLine, ...]) -> SourceLine | None:
        return kernel.get_source_line(
            Op("", location=" at ".join(f"{quote(file)}:{line}" for file, line in call_stack))
        )

    metadata = compiled.metadata
    if is_amd(compiled):
        warp_count = kernel.module.top.get_integer("ttg.total-num-warps", metadata.num_warps)
        return amdgcn.parse_costs(
            disassemble_kernel(compiled), locate_line, warp_count, metadata.shared, get_max_shared_bytes()
        )
    target = TARGETS.get(f"sm_{metadata.target.arch}", TARGETS[DEFAULT_TARGET])
    thread_count = metadata.num_warps * target.warp_size
    return sass.parse_costs(
        disassemble_kernel(compiled),
        compiled.asm["ptx"],
        locate_line,
        thread_count,
        metadata.shared,
        target.threads_per_sm,
        get_max_shared_bytes(),
    )
