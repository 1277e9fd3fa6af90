"""Rewrites PTX so that a kernel's capacity need not be a power of two, as Triton's tensors must.

Unlike `cubin.narrow_wgmma`, this lets ptxas free the registers of the unused columns.
"""

import re
from typing import Any

from tritonkit.compiler.compat.ptxas import assemble_ptx

_WGMMA_PATTERN = re.compile(r"(wgmma\.mma_async\.sync\.aligned\.m64n)(\d+)(k\d+\.f32\.\S+\s+\{)([^}]*)")


def rewrite_wgmma_width(ptx: str, column_count: int) -> str:
    """Set N of every WGMMA to `column_count`. A thread holds two accumulators per four columns, in column order."""

    def rewrite_instruction(match: re.Match[str]) -> str:
        return f"{match[1]}{column_count}{match[3]}{','.join(match[4].split(',')[: column_count // 2])}"

    return _WGMMA_PATTERN.sub(rewrite_instruction, ptx)


def set_wgmma_width(compiled: Any, column_count: int) -> None:
    """Make every WGMMA of a kernel that has not been loaded compute only its first `column_count` columns.

    The kernel must not use the other columns. Its TTGIR still computes them, so the results are the same under a tool.
    """
    if compiled.module is not None or "ptx" not in compiled.asm:
        return
    compiled.asm["ptx"] = rewrite_wgmma_width(compiled.asm["ptx"], column_count)
    compiled.kernel = compiled.asm["cubin"] = assemble_ptx(compiled, compiled.asm["ptx"])
