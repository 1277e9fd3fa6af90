"""Computes the program's index once, at the kernel's start, instead of in each probe.

If a divergent branch reads `%ctaid`, ptxas no longer treats the kernel's own program id as equal in all lanes. Loop
counters and `wgmma` descriptors that derive from it then move from uniform registers to ordinary ones, and spill.
"""

from __future__ import annotations

from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Module
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.ir.types import I32

_REGISTER = "%tritonkit_program"
COPY_INDEX = f"mov.u32 program, {_REGISTER};"
READ_INDEX = (
    "mov.u32 program, %ctaid.z; mov.u32 u, %nctaid.y; mov.u32 w, %ctaid.y; mad.lo.u32 program, program, u, w; "
    "mov.u32 u, %nctaid.x; mov.u32 w, %ctaid.x; mad.lo.u32 program, program, u, w;"
)
"""Sets `program` to the linear index of the CTA."""


def hoist_program_index(module: Module) -> None:
    """Replace `READ_INDEX` in the probes of `module` with `COPY_INDEX`, whose register the kernel's first op sets.

    A called function cannot use that register, and a worker partition does not run the kernel's first op.
    """
    ops = list(module.top.walk())
    probes = [op for op in ops if READ_INDEX in op.properties.get("asm_string", "")]
    if not probes or any(op.has_trait(Trait.CALL, Trait.WARP_SPECIALIZE) for op in ops):
        return
    for probe in probes:
        text = probe.properties["asm_string"]
        probe.properties["asm_string"] = text.replace(READ_INDEX, COPY_INDEX)
    assignment = f"{{\n.reg .b32 program, u, w; {READ_INDEX} mov.u32 {_REGISTER}, program; mov.u32 $0, program;\n}}"
    definition = f"// program: index\n.reg .b32 {_REGISTER};\n{assignment}"
    Builder(module.kernel.get_body().ops[0]).inline_asm(definition, "=r", [], I32)
