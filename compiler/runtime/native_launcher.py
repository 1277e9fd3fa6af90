"""Calls the C function behind Triton's launcher, without the Python layers and the pointer queries around it."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from triton import knobs
from triton.backends.amd.driver import HIPLauncher
from triton.backends.nvidia.driver import CudaLauncher

from tritonkit.compiler.compat.codegen import compile_function
from tritonkit.compiler.compat.kernel import ORIGINAL_LAUNCH, Grid

type NativeLauncher = Callable[[Grid, int, Sequence[Any]], None]
"""Takes the grid, the stream and one value for each entry of the kernel's signature. A pointer may be an address."""

_HEADER = ("x", "y", "z", "stream", "compiled.function", "compiled.packed_metadata")
NO_HOOKS = (None, None, None)  # A value of `Launch.hooks`.


class _Expression(str):
    """Source text that stands for a value while a launcher is traced."""


def is_instrumented(metadata: Any) -> bool:
    """Return whether the kernel takes scratch memory or other parameters that only Triton's launcher supplies."""
    scratch_sizes = (getattr(metadata, name, 0) for name in ("global_scratch_size", "profile_scratch_size"))
    return bool(metadata.instrumentation_mode or any(scratch_sizes))


def has_launch_hooks() -> bool:
    """Return whether Triton calls a hook around each launch, as it does for Proton."""
    enter_hook, exit_hook = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(enter_hook, "calls", enter_hook) or getattr(exit_hook, "calls", exit_hook))


def compile_native_launcher(compiled: Any) -> NativeLauncher:
    """Return a function that launches the loaded kernel `compiled`. It calls no launch hook.

    The order of the C function's parameters differs between vendors and releases, so it is found by tracing the
    launcher once with placeholders.
    """
    launcher, recorded_arguments = compiled._run, list[Any]()
    call_launcher = ORIGINAL_LAUNCH if isinstance(launcher, CudaLauncher) else type(launcher).__call__
    placeholders = (*map(_Expression, _HEADER), *NO_HOOKS, values := _Expression("*values"))
    if type(launcher) in (CudaLauncher, HIPLauncher) and not is_instrumented(compiled.metadata):
        tracer = copy.copy(launcher)
        tracer.launch = lambda *arguments: recorded_arguments.extend(arguments)
        call_launcher(tracer, *placeholders)
        function = launcher.launch
    else:
        function, recorded_arguments = call_launcher, [launcher, *placeholders]
    namespace, expressions = {"function": function, "compiled": compiled}, []
    for index, argument in enumerate(recorded_arguments):
        if type(argument) is _Expression:
            expressions.append(str(argument))
        elif type(argument) is tuple and argument == (values,):
            expressions.append("values")
        else:
            expressions.append(f"constant{index}")
            namespace[expressions[-1]] = argument
    lines = ["x, y, z = grid", f"function({', '.join(expressions)})"]
    return compile_function("grid, stream, values", lines, namespace)
