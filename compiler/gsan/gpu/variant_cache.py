"""Finds a compiled variant in the disk cache, without instrumenting its kernel again.

Triton caches a variant by its text. An entry here maps the kernel and the plan to the files of that cache entry.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import triton
from triton.compiler.compiler import CompiledKernel

from tritonkit.compiler.analysis.synchronization import may_wait_for_programs
from tritonkit.compiler.compat.caching import load_or_compute
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.ir.nodes import Module
from tritonkit.compiler.runtime.variants import compile_instrumented, limit_registers

type ParameterKey = tuple[str, int]
"""Identifies an appended kernel parameter by its name and the index of the argument or shadow it belongs to, or 0."""
type Instrumenter = Callable[[], tuple[Module, list[ParameterKey]]]

_MIN_REGISTERS = 64  # Below this, probes spill, which costs more than the lost occupancy.


def get_compiled_variant(
    kernel: Kernel, plan_key: str, instrument: Instrumenter, min_registers: int = _MIN_REGISTERS
) -> tuple[Any, list[ParameterKey]]:
    """Return the compiled result of `instrument`, or None if that has no probe, and the keys of its parameters.

    `plan_key` must determine that result for `kernel`. `min_registers` is as for `limit_registers`.
    """

    @functools.cache
    def compile_plan() -> tuple[Any, list[ParameterKey]]:
        module, parameter_keys = instrument()
        if not parameter_keys:
            return None, []
        limit_registers(kernel, module, min_registers=0 if may_wait_for_programs(kernel.module) else min_registers)
        return compile_instrumented(kernel, module), parameter_keys

    def describe_variant() -> object:
        compiled, parameter_keys = compile_plan()
        if not compiled:
            return None, parameter_keys
        # `CompiledKernel` reads every file, and these two take megabytes.
        files = {name: path for name, path in compiled.metadata_group.items() if not name.endswith((".llir", ".ptx"))}
        return (files, compiled.hash), parameter_keys

    if not triton.knobs.compilation.always_compile:
        key = f"{kernel.compiled.hash} {plan_key} {min_registers} {kernel.compiled.asm['ttgir']}"
        files, parameter_keys = load_or_compute("gsan_variant.json", key, describe_variant)
        if not files or all(map(os.path.exists, files[0].values())):  # Triton's entry may have been deleted or moved.
            return files and CompiledKernel(None, *files), list(map(tuple, parameter_keys))
    return compile_plan()
