"""The shared and tensor memory usage of a kernel, found by compiling it only up to the allocation passes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars, ir, passes
from triton.runtime import driver
from triton.runtime.autotuner import Heuristics
from triton.runtime.cache import get_cache_key

from tritonkit.compiler.compat import mlir
from tritonkit.compiler.compat.buffer_allocation import add_allocation_passes
from tritonkit.compiler.compat.caching import DiskCacheEntry
from tritonkit.compiler.errors import UnsupportedSetup


class ResourceUsage(NamedTuple):
    shared_bytes: int
    tensor_memory_columns: int


def allocate_memory(native: Any, arch: int, options: Any) -> ResourceUsage:
    """Run the allocation passes on the TTGIR module `native` in place, and return its memory usage."""
    pass_manager = ir.pass_manager(native.context)
    passes.ttgpuir.add_combine_tensor_select_and_if(pass_manager)
    add_allocation_passes(pass_manager, arch, options)
    pass_manager.run(native, "tritonkit")
    return ResourceUsage(native.get_int_attr("ttg.shared"), native.get_int_attr("ttg.tensor_memory_size") or 0)


def _compile_to_allocation(source: Any, backend: Any, options: Any) -> ResourceUsage:
    context, stages = mlir.create_context(backend.target), dict[str, Any]()
    backend.add_stages(stages, options, source.language)
    codegen_functions = backend.get_codegen_implementation(options)
    module = source.make_ir(backend.target, options, codegen_functions, backend.get_module_map(), context)
    for name in list(stages)[: list(stages).index("llir")]:
        module = stages[name](module, {})
    return allocate_memory(module, backend.target.arch, options)


def compute_resource_usage(kernel: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> ResourceUsage:
    """Return the memory usage of `kernel[grid](*args, **keywords)` on the current GPU.

    The result is stored in Triton's disk cache, under a key distinct from the kernel's.
    """
    keywords = dict(keywords)
    while isinstance(kernel, Heuristics):
        for name, heuristic in kernel.values.items():
            keywords[name] = heuristic(dict(zip(kernel.arg_names, args, strict=False)) | keywords)
        kernel = kernel.fn
    keywords = {name: value for name, value in keywords.items() if name not in ("grid", "warmup")}
    keywords["debug"] = keywords.get("debug", kernel.debug) or knobs.runtime.debug
    _, _, target, backend, bind = kernel.device_caches[driver.active.get_current_device()]
    if target.backend != "cuda":
        raise UnsupportedSetup(f"shared memory usage can be computed for NVIDIA GPUs only, not for {target.arch}")
    options, *specialization = kernel._pack_args(backend, keywords, *bind(*args, **keywords))
    source = kernel.ASTSource(kernel, *specialization)
    key = get_cache_key(source, backend, options, get_cache_invalidating_env_vars())
    entry = DiskCacheEntry("resource_usage.json", key)
    text = entry.get_or_build(lambda: json.dumps(_compile_to_allocation(source, backend, options)).encode())
    return ResourceUsage(*json.loads(text))
