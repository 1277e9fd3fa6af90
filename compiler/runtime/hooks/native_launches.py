"""Hooks that report as unchecked the launches that bypass `CompiledKernel.run`, which no tool can intercept."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from triton.backends.nvidia.driver import CudaLauncher

from tritonkit.compiler.runtime.hooks.launch import is_bypassed
from tritonkit.compiler.runtime.patching import SharedContext, hook_function, patch_on_import
from tritonkit.compiler.runtime.tool import report_unchecked

_AOTI_RUN_METHODS = ("run", "boxed_run", "run_with_lazy_cuda_graphs")


def _call_launcher(original: Callable[..., Any], *args: Any) -> Any:
    if not is_bypassed():
        report_unchecked("a kernel", "its launcher was made before tritonkit began: launch it as kernel[grid](...)")
    return original(*args)


def _call_interpreter(original: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    report_unchecked(executor.fn.__name__, "it ran in Triton's interpreter: unset TRITON_INTERPRET")
    return original(executor, *args, **kwargs)


def _call_compiled_graph(original: Callable[..., Any], graph: Any, *args: Any) -> Any:
    if graph.fx_kwargs.get("cpp_wrapper") and "cuda" in graph.device_types:
        report_unchecked("a compiled graph", "its C++ wrapper launches the kernels: compile it with cpp_wrapper=False")
    return original(graph, *args)


def _run_aoti_model(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    if not hasattr(runner, "get_metadata") or runner.get_metadata().get("AOTI_DEVICE_KEY") != "cpu":
        report_unchecked("an AOTInductor model", "it launches its kernels from C++: run it through torch.compile too")
    return original(runner, *args, **kwargs)


@SharedContext
@contextlib.contextmanager
def native_launch_hooks() -> Iterator[None]:
    def hook_call(class_name: str, hook: Callable[..., Any], module: Any) -> contextlib.AbstractContextManager[None]:
        return hook_function(getattr(module, class_name), "__call__", hook)

    with contextlib.ExitStack() as stack:
        stack.enter_context(hook_function(CudaLauncher, "__call__", _call_launcher))
        for module_name, class_name, hook in (
            ("triton.runtime.interpreter", "GridExecutor", _call_interpreter),
            ("torch._inductor.output_code", "CompiledFxGraph", _call_compiled_graph),
        ):
            stack.enter_context(patch_on_import(module_name, functools.partial(hook_call, class_name, hook)))
        for class_name in ("AOTIModelPackageLoader", "AOTIModelContainerRunnerCuda"):
            runner_class = getattr(torch._C._aoti, class_name, None)  # A CPU build of torch has no CUDA runner.
            for name in (name for name in _AOTI_RUN_METHODS if hasattr(runner_class, name)):
                stack.enter_context(hook_function(runner_class, name, _run_aoti_model))
        yield
