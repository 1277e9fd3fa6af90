"""Compilation and launch of variants. A variant is a modified copy of a kernel with extra integer parameters."""

import copy
import types
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
import triton
from triton.compiler.compiler import max_shared_mem
from triton.errors import TritonError
from triton.runtime import driver
from triton.runtime.errors import OutOfResources

from tritonkit.compiler.compat.kernel import Kernel, Launch, launch_compiled_kernel
from tritonkit.compiler.compat.mlir import write_temporary_ttgir
from tritonkit.compiler.compat.targets import (
    REGISTER_GRANULARITY,
    REGISTERS_PER_SM,
    RESERVED_SHARED_BYTES,
    WARP_SIZE,
    compute_programs_per_sm,
)
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.ir.nodes import Module
from tritonkit.compiler.ir.printer import to_text
from tritonkit.compiler.ir.types import Type
from tritonkit.compiler.runtime.native_launcher import compile_native_launcher

MAX_REGISTERS = 255
_SHARED_GRANULARITY = 128


def compile_variant(kernel: Kernel, module: Module) -> Any:
    """Compile `module` with the options of `kernel`. This needs no GPU.

    The cache key is derived from the modified text, so it differs from that of every original kernel.
    """
    # Overlapping launches would share a tool's buffers; the kernel's own waits stay correct without the overlap.
    options = kernel.options | {"launch_pdl": False, "ir_override": None}
    with write_temporary_ttgir(to_text(module)) as path:
        return triton.compile(path, target=kernel.compiled.metadata.target, options=options)


def compile_instrumented(kernel: Kernel, module: Module) -> Any:
    """Like `compile_variant`, but raise `UnsupportedKernel` if Triton fails."""
    try:
        return compile_variant(kernel, module)
    except (RuntimeError, TritonError) as error:
        reason = str(error).splitlines()[0]
        raise UnsupportedKernel(f"Triton could not compile the instrumented kernel: {reason}") from error


def _count_resident_programs(compiled: Any) -> int:
    properties = torch.cuda.get_device_properties(get_device_index())
    thread_count = compiled.metadata.num_warps * compiled.metadata.warp_size
    limits = properties.max_threads_per_multi_processor, properties.shared_memory_per_multiprocessor
    return compute_programs_per_sm(compiled.n_regs, thread_count, compiled.metadata.shared, *limits)


def get_max_shared_bytes() -> int:
    """Return the shared memory limit of one program on the current device, real or virtual."""
    return int(driver.active.utils.get_device_properties(get_device_index())["max_shared_mem"])


def compute_shared_budget(kernel: Kernel) -> int:
    """Return the maximum bytes of shared memory per program that preserve the occupancy of `kernel`."""
    properties = torch.cuda.get_device_properties(get_device_index())
    bytes_per_program = (
        properties.shared_memory_per_multiprocessor // _count_resident_programs(kernel.compiled) - RESERVED_SHARED_BYTES
    )
    return int(min(bytes_per_program // _SHARED_GRANULARITY * _SHARED_GRANULARITY, max_shared_mem(get_device_index())))


def limit_registers(kernel: Kernel, module: Module, min_registers: int) -> None:
    """Set `ttg.maxnreg` on `module` so that it preserves the occupancy of `kernel`.

    The limit is raised to `min_registers` as far as one program still fits, except for a cooperative launch.
    """
    compiled, attributes = kernel.compiled, module.top.attributes
    if module.has_partitions:
        return  # Its partitions divide a fixed number of registers among themselves.
    thread_count = compiled.metadata.num_warps * WARP_SIZE
    resident_threads = _count_resident_programs(compiled) * thread_count
    budget = REGISTERS_PER_SM // resident_threads // REGISTER_GRANULARITY * REGISTER_GRANULARITY
    if not compiled.metadata.launch_cooperative_grid:
        budget = max(budget, min(min_registers, REGISTERS_PER_SM // thread_count))
    attributes["ttg.maxnreg"] = f"{min(budget, MAX_REGISTERS)} : i32"


def load_variant(kernel: Kernel, compiled: Any, extra: Sequence[Type] = (), shared_limit: int = 0) -> None:
    """Load `compiled` so that it takes the arguments of `kernel`, followed by one of each type in `extra`."""
    original = kernel.compiled
    # A kernel compiled from TTGIR has a flat signature and no descriptor metadata; the launcher needs both.
    source = copy.copy(original.src)
    source.signature = original.src.signature | {
        f"tritonkit_{index}": f"u{type.bits}" for index, type in enumerate(extra)
    }
    descriptors = {"tensordesc_meta": getattr(original.metadata, "tensordesc_meta", None)}
    compiled.src, compiled.metadata = source, types.SimpleNamespace(**compiled.metadata._asdict() | descriptors)
    compiled.metadata.shared = max(compiled.metadata.shared, shared_limit)
    try:
        compiled._init_handles()
    except OutOfResources as error:
        raise UnsupportedKernel(f"the instrumented kernel needs too much {error.name}: use smaller blocks") from error


class Variant:
    """A compiled and loaded variant of a kernel.

    A launch may request up to `shared_limit` bytes of shared memory, of which Triton's allocations occupy the first
    `shared_bytes`.
    """

    def __init__(self, kernel: Kernel, module: Module, shared_limit: int = 0) -> None:
        extra = module.kernel.get_body().args[len(kernel.module.kernel.get_body().args) :]
        self._load(kernel, compile_instrumented(kernel, module), [arg.type for arg in extra], shared_limit)

    @classmethod
    def from_compiled(cls, kernel: Kernel, compiled: Any, extra: Sequence[Type]) -> Self:
        variant = cls.__new__(cls)
        variant._load(kernel, compiled, extra, 0)
        return variant

    def _load(self, kernel: Kernel, compiled: Any, extra: Sequence[Type], shared_limit: int) -> None:
        self.compiled = compiled
        self.shared_bytes: int = compiled.metadata.shared
        self.warp_count: int = compiled.metadata.num_warps
        load_variant(kernel, compiled, extra, shared_limit)
        self._requested_shared_bytes, self._launch_natively = -1, compile_native_launcher(compiled)

    def launch(self, launch: Launch, extra: Sequence[int], shared_bytes: int = 0) -> None:
        if shared_bytes != self._requested_shared_bytes:
            self._requested_shared_bytes = shared_bytes
            self.compiled.packed_metadata = (*self.compiled.packed_metadata[:2], max(self.shared_bytes, shared_bytes))
        if launch.values is None:
            launch_compiled_kernel(self.compiled, launch, extra)
        else:
            self._launch_natively(launch.grid, launch.stream, (*launch.values, *extra))
            launch.has_started = True


def use_stream(device: int, stream: int) -> AbstractContextManager[Any]:
    """Return a context in which the raw CUDA handle `stream` is torch's current stream."""
    return torch.cuda.stream(torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device))


def get_device_index() -> int:
    return int(driver.active.get_current_device())
