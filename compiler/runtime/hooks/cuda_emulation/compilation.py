"""Makes `torch.compile` treat the emulated device as a GPU, so that Inductor generates Triton kernels for the target.

Dynamo and Inductor compute on fake tensors, which can have a CUDA device on any machine. So the fake tensor of a tagged
tensor gets that device, and the generated code runs under `CudaEmulationMode`, like a script that names `cuda`.
"""

import contextlib
import dataclasses
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.meta_utils import MetaTensorDescriber
from triton.runtime import driver

from tritonkit.compiler.runtime.hooks.cuda_emulation.autograd_engine import emulate_primary_context
from tritonkit.compiler.runtime.hooks.cuda_emulation.streams import get_current_stream
from tritonkit.compiler.runtime.hooks.cuda_emulation.tensors import (
    CUDA_DEVICE,
    CudaEmulationMode,
    add_cuda_tag,
    has_cuda_tag,
    is_fake_mode_active,
)
from tritonkit.compiler.runtime.hooks.launch import is_bypassed
from tritonkit.compiler.runtime.hooks.torch_dispatch import emulate_device_operation, is_emulating_device
from tritonkit.compiler.runtime.patching import hook_function, patch_on_import, replace_attribute

_Patch = contextlib.AbstractContextManager[object]

_NOMINAL_MILLISECONDS = 1.0  # Every benchmark's result. A fused kernel therefore beats the two that it replaces.
_MODULES_WITH_DEVICE_CACHES = ("torch.utils._triton", "torch._inductor.utils", "torch._dynamo.trace_rules")
_CONSTANT_QUERIES = {
    torch.cuda: "is_available device_count current_device get_device_capability get_device_name is_bf16_supported "
    "get_device_properties",
    torch.accelerator: "is_available device_count current_accelerator current_device_index",
}
_STREAM_NAMES = ("Stream", "Event", "current_stream", "default_stream", "set_stream", "stream", "synchronize")
_INTERFACE_FUNCTIONS = (
    "current_device set_device stream current_stream set_stream synchronize get_device_properties memory_allocated "
    "is_bf16_supported _exchange_device _maybe_exchange_device device"
)


class DeviceProperties(SimpleNamespace):
    """The result of `torch.cuda.get_device_properties`, which Dynamo treats as a constant."""


def _describe_tensor(original: Callable[..., Any], describer: Any, tensor: torch.Tensor, **kwargs: Any) -> Any:
    if not has_cuda_tag(tensor):
        return original(describer, tensor, **kwargs)
    if tensor.is_leaf:
        add_cuda_tag(tensor.grad)  # Autograd allocates it outside the mode.
    return dataclasses.replace(original(describer, tensor, **kwargs), device=CUDA_DEVICE)


def _compare_metadata(original: Callable[..., None], real: Any, fake: Any, /, *args: Any, **kwargs: Any) -> None:
    """Give the result of a device operation the CUDA device when `opcheck` compares it with a fake one."""
    if isinstance(fake, FakeTensor) and fake.is_cuda and not isinstance(real, FakeTensor) and is_emulating_device():
        real = FakeTensorMode().from_tensor(add_cuda_tag(real))
    original(real, fake, *args, **kwargs)


def _guard_device(original: Callable[..., None], builder: Any, guard: Any, *args: Any, **kwargs: Any) -> None:
    """Add the tag and the target to a tensor's guard, which compares only the real device."""
    original(builder, guard, *args, **kwargs)
    if guard.name.endswith(".grad"):  # It is on its tensor's device, but may not be tagged yet.
        return
    manager = builder.get_guard_manager(guard)
    expected = _get_tensor_target(builder.get(guard))
    description = f"the emulated device of {guard.name} is {expected}"
    manager.add_lambda_guard(lambda tensor: _get_tensor_target(tensor) == expected, [description], guard.user_stack)


def _get_tensor_target(tensor: Any) -> Any:
    return driver.active.get_current_target() if has_cuda_tag(tensor) else None


def _allocate_strided(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Any:
    with torch._C.DisableTorchFunction(), emulate_device_operation():
        return add_cuda_tag(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))


def _get_raw_stream(device_index: int) -> int:
    return get_current_stream().cuda_stream


def _rank_choices(choices: Sequence[Any]) -> dict[Any, float]:
    """Return times that select the first Triton template that fits the target, or else a library call."""
    templates = [choice for choice in choices if type(choice).__name__ == "TritonTemplateCaller"]
    times = {choice: math.inf if choice in templates else 2 * _NOMINAL_MILLISECONDS for choice in choices}
    for choice in templates:
        with contextlib.suppress(Exception):  # Inductor also skips a choice that fails to compile, for any reason.
            choice.precompile()
            return times | {choice: _NOMINAL_MILLISECONDS}
    return times


def _compile_with_python_wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Turn off `cpp_wrapper`, whose code would launch through the CUDA driver. AOTInductor cannot do without it."""
    inductor, patches = sys.modules["torch._inductor.compile_fx"], kwargs.get("config_patches") or {}
    if patches.get("cpp_wrapper", inductor.config.cpp_wrapper) and not inductor.V.aot_compilation:
        kwargs["config_patches"] = patches | {"cpp_wrapper": False}
    return original(*args, **kwargs)


def _clear_device_caches() -> None:
    """Discard what torch has cached about the devices, which the emulation changes when it starts and ends."""
    for module in filter(None, map(sys.modules.get, _MODULES_WITH_DEVICE_CACHES)):
        for value in list(vars(module).values()):
            if isinstance(value, functools._lru_cache_wrapper):
                value.cache_clear()
    if interfaces := sys.modules.get("torch._dynamo.device_interface"):
        interfaces.caching_worker_device_properties.pop("cuda", None)
    if hints := sys.modules.get("torch._inductor.runtime.hints"):
        hints.DeviceProperties.create.cache_clear()
    if codecache := sys.modules.get("torch._inductor.codecache"):
        codecache.CacheBase.get_system.cache_clear()
        codecache.CacheBase.get_local_cache_path.cache_clear()


def _list_interface_patches(module: ModuleType) -> list[_Patch]:
    """`CudaInterface` holds the functions that `torch.cuda` had when Dynamo was imported."""
    functions = {name.lstrip("_"): getattr(torch.cuda, name) for name in _INTERFACE_FUNCTIONS.split()}
    functions |= {"get_raw_stream": _get_raw_stream, "device_count": lambda: 1}
    return [replace_attribute(module.CudaInterface, name, staticmethod(value)) for name, value in functions.items()]


def _list_device_context_patches(module: ModuleType) -> list[_Patch]:
    """Dynamo's models of `torch.cuda.device` and `torch.accelerator.device_index` may hold functions of the driver."""
    classes = (getattr(module, name, None) for name in ("CUDADeviceVariable", "AcceleratorDeviceIndexVariable"))
    return [
        replace_attribute(cls, f"_{prefix}exchange_fn", staticmethod(getattr(torch.cuda, f"_{prefix}exchange_device")))
        for cls in classes
        if hasattr(cls, "_exchange_fn")
        for prefix in ("", "maybe_")
    ]


def _register_constant_queries(module: ModuleType) -> list[_Patch]:
    """Let Dynamo evaluate the emulated device queries while it traces. It recognizes torch's own by identity."""
    sys.modules["torch._dynamo.utils"].common_constant_types.add(DeviceProperties)
    for owner, names in _CONSTANT_QUERIES.items():
        for function in (getattr(owner, name) for name in names.split()):
            module.constant_fold_functions.update(dict.fromkeys([function, inspect.unwrap(function)]))
    return []


def _break_at_stream_call(original: Callable[..., Any], variable: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the uses of emulated streams outside the graph. Dynamo can trace only real ones."""
    owners = torch, torch.cuda, torch.accelerator
    if any(
        variable.value is vars(owner).get(name) for owner in owners for name in _STREAM_NAMES if name in vars(owner)
    ):
        sys.modules["torch._dynamo.exc"].unimplemented(
            gb_type="emulated CUDA stream",
            context=str(variable.value),
            explanation="tritonkit cannot trace streams or events without a GPU",
            hints=["Use them outside the compiled function."],
        )
    return original(variable, *args, **kwargs)


def _list_selection_patches(module: ModuleType) -> list[_Patch]:
    cache = module.AlgorithmSelectorCache
    return [
        replace_attribute(cache, "make_precompile_fn", lambda *_, **__: dict),
        replace_attribute(cache, "make_benchmark_fn", staticmethod(lambda *_, **__: _rank_choices)),
        replace_attribute(module, "_log_autotune_choices_stats", lambda *_, **__: None),
        replace_attribute(cache, "log_results", staticmethod(lambda *_, **__: None)),
    ]


def _list_benchmark_patches(module: ModuleType) -> list[_Patch]:
    def benchmark(_: Any, fn: Any, fn_args: Any = None, fn_kwargs: Any = None, *__: Any, **___: Any) -> float:
        """Call `fn` once, so that a tool sees the candidate, in place of timing it."""
        if not is_bypassed():
            fn(*fn_args or (), **fn_kwargs or {})
        return _NOMINAL_MILLISECONDS

    return [
        replace_attribute(module.Benchmarker, "benchmark", benchmark),
        replace_attribute(module.benchmarker, "benchmark_gpu", lambda fn, *_, **__: benchmark(None, fn)),
    ]


@contextlib.contextmanager
def _enter_patches(list_patches: Callable[[ModuleType], list[_Patch]], module: ModuleType) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for patch in list_patches(module):
            stack.enter_context(patch)
        yield


def _run_autograd_engine(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not is_fake_mode_active():
        return original(*args, **kwargs)
    with emulate_primary_context, torch.autograd.set_multithreading_enabled(False):  # No thread serves the device.
        return original(*args, **kwargs)


def _trace_operation(original: Callable[..., Any], mode: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Do not fold the transfer of a constant, which would allocate CUDA memory."""
    if function not in (torch.ops.prims.device_put.default, torch.ops.aten._to_copy.default):
        return original(mode, function, *args, **kwargs)
    with replace_attribute(sys.modules[original.__module__], "CONSTANT_NUMEL_LIMIT", -1):
        return original(mode, function, *args, **kwargs)


@contextlib.contextmanager
def emulate_compilation(mode: CudaEmulationMode) -> Iterator[None]:
    """Install the hooks that compile for the emulated device. `mode` runs the generated code."""

    def compile_graph(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Enter `mode` for the backend and for its result. Dynamo exits the modes that it has traced."""
        # A checkpoint must save the state from which operations draw, which a graph-safe generator does not hold.
        with mode.enter_once(), sys.modules["torch._functorch.config"].patch(graphsafe_rng_functionalization=False):
            compiled = original(*args, **kwargs)

        def run_graph(*inputs: Any) -> Any:
            with mode.enter_once():
                return compiled(*inputs)

        return run_graph

    def call_optimizer(original: Callable[..., Any], variable: Any, tracer: Any, name: str, *args: Any) -> Any:
        """Enter `mode` while Dynamo allocates the real tensors of an optimizer's state."""
        with mode.enter_once() if name == "_init_group" else contextlib.nullcontext():
            return original(variable, tracer, name, *args)

    patches_by_module: dict[str, Callable[[ModuleType], list[_Patch]]] = {
        "torch.fx.experimental.proxy_tensor": lambda module: [hook_function(module, "proxy_call", _trace_operation)],
        "torch._dynamo.device_interface": _list_interface_patches,
        "torch._dynamo.guards": lambda module: [hook_function(module.GuardBuilder, "TENSOR_MATCH", _guard_device)],
        "torch._dynamo.output_graph": lambda module: [
            hook_function(module.OutputGraph, "call_user_compiler", compile_graph)
        ],
        "torch._dynamo.variables.ctx_manager": _list_device_context_patches,
        "torch._dynamo.variables.torch": lambda module: [
            *_register_constant_queries(module),
            hook_function(module.TorchInGraphFunctionVariable, "call_function", _break_at_stream_call),
        ],
        "torch._dynamo.variables.user_defined": lambda module: [
            hook_function(module.UserDefinedClassVariable, "call_function", _break_at_stream_call)
        ],
        "torch._dynamo.variables.optimizer": lambda module: [
            hook_function(module.OptimizerVariable, "call_method", call_optimizer)
        ],
        "torch._inductor.async_compile": lambda module: [replace_attribute(module, "get_compile_threads", lambda: 1)],
        # Without graph trees, every call runs the generated code, and is checked with its own data.
        "torch._inductor.compile_fx": lambda module: [
            replace_attribute(module, "cudagraphify", lambda model, *_, **__: model),
            hook_function(module, "compile_fx", _compile_with_python_wrapper),
        ],
        "torch._inductor.cudagraph_trees": lambda module: [
            replace_attribute(module, "cudagraphify_impl", lambda model, *_, **__: model)
        ],
        "torch._inductor.runtime.triton_helpers": lambda module: [
            replace_attribute(module, "set_driver_to_gpu", lambda: None)
        ],
        "torch._inductor.runtime.triton_heuristics": lambda module: [
            replace_attribute(module, "GPUTarget", lambda *_: driver.active.get_current_target()),  # It may be AMD's.
            replace_attribute(module.StaticTritonCompileResult, "can_statically_launch", lambda *_, **__: None),
            replace_attribute(module.CachingAutotuner, "copy_args_to_cpu_if_needed", lambda *_, **__: {}),
        ],
        "torch._inductor.runtime.benchmarking": _list_benchmark_patches,
        "torch._inductor.select_algorithm": _list_selection_patches,
        "torch._inductor.codegen.triton": lambda module: [
            replace_attribute(
                module.TritonScheduling,
                "benchmark_codegened_module",
                lambda _, mod, *__, **___: (_NOMINAL_MILLISECONDS, mod.__file__),
            )
        ],
    }
    with contextlib.ExitStack() as stack:
        stack.callback(_clear_device_caches)
        stack.enter_context(hook_function(torch.autograd, "_engine_run_backward", _run_autograd_engine))
        stack.enter_context(hook_function(torch._prims_common, "compare_tensor_meta", _compare_metadata))
        stack.enter_context(hook_function(MetaTensorDescriber, "describe_tensor", _describe_tensor))
        stack.enter_context(replace_attribute(torch._C._dynamo.guards, "_empty_strided_cuda", _allocate_strided))
        stack.enter_context(replace_attribute(torch._C, "_cuda_getCurrentRawStream", _get_raw_stream))
        for module_name, list_patches in patches_by_module.items():
            stack.enter_context(patch_on_import(module_name, functools.partial(_enter_patches, list_patches)))
        _clear_device_caches()
        yield
