"""The number of programs of a kernel that can be resident on a GPU simultaneously."""

import contextlib
import re

from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.disassembly import disassemble_kernel, is_amd
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.compat.targets import RESERVED_SHARED_BYTES, TARGETS, Target, compute_programs_per_sm
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.runtime.device import get_current_target

_MAX_BLOCKS_PER_SM = {"sm_86": 16, "sm_89": 24}
_DEFAULT_MAX_BLOCKS_PER_SM = 32


def get_target(kernel: Kernel) -> Target:
    """Return the best-known GPU of the architecture that `kernel` was compiled for."""
    arch = kernel.compiled.metadata.target.arch
    return TARGETS[arch if is_amd(kernel.compiled) else f"sm_{arch}"]


def get_max_blocks_per_sm(target: Target) -> int:
    return _MAX_BLOCKS_PER_SM.get(target.name, _DEFAULT_MAX_BLOCKS_PER_SM)


def _read_register_count(kernel: Kernel) -> int:
    with contextlib.suppress(UnsupportedKernel, KeyError):  # A saved launch has no machine code.
        return max(map(int, re.findall(r"REG:(\d+)", disassemble_kernel(kernel.compiled))), default=1)
    return 1


@cache_per_kernel
def get_resident_limit(kernel: Kernel, *, on_gpu: bool = False) -> int:
    """Return an upper bound on the resident programs of `kernel`, on the current GPU if `on_gpu` is set.

    Register usage is ignored for AMD targets and for a saved launch.
    """
    target = get_current_target() if on_gpu else get_target(kernel)
    metadata, top = kernel.compiled.metadata, kernel.module.top
    thread_count = getattr(metadata, "num_warps", top.get_integer("ttg.num-warps")) * target.warp_size
    shared_bytes = getattr(metadata, "shared", 0)
    if target.is_amd:
        blocks_per_sm = min(target.threads_per_sm // thread_count, target.shared_bytes // max(shared_bytes, 1))
    else:
        register_count = kernel.compiled.n_regs if on_gpu else _read_register_count(kernel)
        blocks_per_sm = compute_programs_per_sm(
            register_count,
            thread_count,
            shared_bytes,
            target.threads_per_sm,
            target.shared_bytes + RESERVED_SHARED_BYTES,
        )
        blocks_per_sm = min(blocks_per_sm, get_max_blocks_per_sm(target))
    return int(max(blocks_per_sm * target.sm_count // metadata.num_ctas, 1))
