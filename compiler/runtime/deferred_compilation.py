"""Defers Triton's stages after TTGIR for NVIDIA targets, until a caller reads their output.

The executor runs TTGIR, and lowering, LLVM and `ptxas` take most of a compilation's time. A kernel that those stages
may reject for a reason in its source is still compiled completely, so that it raises the same error as on a GPU.
"""

import collections
import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from triton import knobs
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import compiler

from tritonkit.compiler.compat.caching import DiskCacheEntry
from tritonkit.compiler.compat.kernel import convert_to_options
from tritonkit.compiler.compat.mlir import write_temporary_ttgir
from tritonkit.compiler.compat.resource_usage import allocate_memory
from tritonkit.compiler.compat.targets import REGISTERS_PER_SM
from tritonkit.compiler.ir.syntax import STRING
from tritonkit.compiler.runtime.patching import SharedContext, hook_function

# Triton adds its environment variables to a kernel's cache key and metadata, so a GPU never loads a deferred kernel.
_DEFERRAL_VARIABLE = "TRITONKIT_DEFER_MACHINE_CODE"
_DEFERRED_STAGES = ("llir", "ptx", "cubin")
_BACKEND_OPTIONS = ("instrumentation_mode", "ir_override", "min_shared_mem", "ptx_options")
_BACKEND_KNOBS = ("always_compile", "dump_ir", "override", "store_binary_only")
_TARGET_DEPENDENT_IR = re.compile(r"tensordesc|warp_specialize|tensor_memory|[<x ]f8E\d|fp4_to_fp")
_INLINE_ASSEMBLY = re.compile(rf"inline_asm ({STRING} \{{(?:{STRING}|[^}}])*\}})(.*)")
# Not every combination of these ops' modifiers and types can be lowered.
_MODIFIED_OP = re.compile(
    r"\b(tt\.fp_to_fp|ttg?\.\w+(?=.* (?:cacheModifier|cache) = |.*cache_modifier = (?!none)))(.*)"
)
_MODIFIER = re.compile(r"\w+ = [a-z]\w*")
_ELEMENT_TYPE = re.compile(r"(?<=[ x<])(?:b?f\d+|i\d+|!tt\.ptr)")
_MAX_REGISTERS_PER_THREAD = 255  # With fewer, one WGMMA instruction may need more than a thread has.


class _DeferredOutputs(collections.UserDict[str, Any]):
    """`CompiledKernel.asm` of a deferred kernel. The first read of a deferred stage's output compiles the kernel."""

    def __init__(self, kernel: Any) -> None:
        super().__init__(kernel.asm)
        self._options = convert_to_options(kernel.metadata)

    def __getitem__(self, stage: str) -> Any:
        if stage in (*_DEFERRED_STAGES, "sass") and not self.data.get(stage):
            with write_temporary_ttgir(self.data["ttgir"]) as path:
                self.data[stage] = compiler.compile(path, self._options["target"], self._options).asm[stage]
        return self.data[stage]


def _get_cache_key(original: Callable[..., str], source: Any, backend: Any, options: Any, env_vars: Any) -> str:
    """Add `_DEFERRAL_VARIABLE` to `env_vars`, unless the source, an option or a knob needs the complete compilation."""
    if (
        isinstance(backend, CUDABackend)
        and type(source) is compiler.ASTSource  # Neither IR nor Gluon.
        and source.name.isascii()
        and options.num_ctas == 1
        and not any(getattr(options, name, None) for name in _BACKEND_OPTIONS)
        and not any(getattr(knobs.compilation, name) for name in _BACKEND_KNOBS)
        and not knobs.runtime.add_stages_inspection_hook
    ):
        env_vars[_DEFERRAL_VARIABLE] = "1"
    return original(source, backend, options, env_vars)


def _may_fail_to_compile(ttgir: str, options: Any) -> bool:
    register_limit = options.maxnreg or REGISTERS_PER_SM // (options.num_warps * options.warp_size)
    may_lack_registers = register_limit < _MAX_REGISTERS_PER_THREAD and "warp_group_dot" in ttgir
    return may_lack_registers or bool(_TARGET_DEPENDENT_IR.search(ttgir))


def _list_assembly_markers(ttgir: str, backend: Any, options: Any) -> list[DiskCacheEntry]:
    """Return, for each distinct inline assembly and `_MODIFIED_OP`, an entry that exists once it has compiled."""
    keys = {(text, *_ELEMENT_TYPE.findall(operands)) for text, operands in _INLINE_ASSEMBLY.findall(ttgir)}
    for name, rest in _MODIFIED_OP.findall(ttgir):
        keys.add((name, *_MODIFIER.findall(rest), *(_ELEMENT_TYPE.findall(rest) if name == "tt.fp_to_fp" else ())))
    return [DiskCacheEntry("assembled", f"{backend.hash()} {options.arch} {options.ptx_version} {key}") for key in keys]


def _add_stages(original: Callable[..., None], backend: Any, stages: Any, options: Any, language: Any) -> None:
    original(backend, stages, options, language)
    run_llir_stage, run_ptx_stage, run_cubin_stage = (stages[name] for name in _DEFERRED_STAGES)
    assembly_markers: list[DiskCacheEntry] = []

    def lower_module(module: Any, metadata: dict[str, Any]) -> Any:
        if not metadata.pop(_DEFERRAL_VARIABLE, None):
            return run_llir_stage(module, metadata)
        assembly_markers.extend(_list_assembly_markers(ttgir := module.str_nodebug(), backend, options))
        if _may_fail_to_compile(ttgir, options) or not all(marker.exists() for marker in assembly_markers):
            return run_llir_stage(module, metadata)
        usage = allocate_memory(module, backend.target.arch, options)
        metadata.update(name=module.get_entry_func_name(), shared=usage.shared_bytes, tmem_size=0)
        metadata.update(global_scratch_size=0, global_scratch_align=1, profile_scratch_size=0, profile_scratch_align=1)
        return ""

    def assemble_ptx(ptx: str, metadata: dict[str, Any]) -> Any:
        cubin = run_cubin_stage(ptx, metadata) if ptx else b""
        for marker in assembly_markers:
            marker.get_or_build(bytes)
        return cubin

    stages.update(llir=lower_module, ptx=lambda llir, metadata: llir and run_ptx_stage(llir, metadata))
    stages.update(cubin=assemble_ptx)


def _initialize_kernel(original: Callable[..., None], kernel: Any, *args: Any, **kwargs: Any) -> None:
    original(kernel, *args, **kwargs)
    if not kernel.kernel:
        kernel.asm = _DeferredOutputs(kernel)


@SharedContext
@contextlib.contextmanager
def deferred_compilation() -> Iterator[None]:
    """Inside the block, kernels get their metadata and TTGIR, and their machine code on demand."""
    with (
        hook_function(compiler, "get_cache_key", _get_cache_key),
        hook_function(CUDABackend, "add_stages", _add_stages),
        hook_function(compiler.CompiledKernel, "__init__", _initialize_kernel),
    ):
        yield
