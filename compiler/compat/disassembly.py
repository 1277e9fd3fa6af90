"""The machine code of a compiled kernel, as text."""

import subprocess
import tempfile
from typing import Any

from triton import knobs

from tritonkit.compiler.errors import UnsupportedKernel


def is_amd(compiled: Any) -> bool:
    return bool(compiled.metadata.target.backend == "hip")


def disassemble_kernel(compiled: Any) -> str:
    """Return AMDGCN assembly, or for NVIDIA, SASS with source lines followed by a resource usage summary."""
    if is_amd(compiled):
        return str(compiled.asm["amdgcn"])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        commands = [knobs.nvidia.nvdisasm.path, "-c", "-gi", "-ndf"], [knobs.nvidia.cuobjdump.path, "-res-usage"]
        results = [
            subprocess.run([*command, binary.name], capture_output=True, text=True, check=False) for command in commands
        ]
    if any(result.returncode for result in results):
        raise UnsupportedKernel("Triton's bundled nvdisasm or cuobjdump failed to read the kernel's cubin")
    return "".join(result.stdout for result in results)
