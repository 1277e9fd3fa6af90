"""Hooks that route the launches of Inductor's kernels to the active tool, whenever and wherever they were compiled.

Each Inductor launcher is a generated function that computes the grid and calls its global `runner`, which is bound to
native code. While a tool is active, that global is a `_Runner`. Inductor's configuration and caches are unchanged.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import triton
from triton.compiler.compiler import ASTSource, CompiledKernel
from triton.runtime import driver

from tritonkit.compiler.errors import describe_error
from tritonkit.compiler.runtime.dispatch.jit_function import BoundHandler, bind_handler, get_device_getter
from tritonkit.compiler.runtime.hooks.autotuner import UNTIMED_DURATION, Candidate, TuningRun
from tritonkit.compiler.runtime.hooks.compiled_graphs import graph_call_state
from tritonkit.compiler.runtime.hooks.launch import Handler, bypass_interception, get_active_handler, is_bypassed
from tritonkit.compiler.runtime.native_launcher import has_launch_hooks
from tritonkit.compiler.runtime.patching import SharedContext, hook_function, patch_on_import, wrap_attribute
from tritonkit.compiler.runtime.tool import active_tools, report_unchecked

# These time generated kernels on Inductor's own inputs. The selected kernel's launch is intercepted as usual.
_BENCHMARK_METHODS = (
    ("torch._inductor.autotune_process", "BenchmarkRequest", "benchmark"),
    ("torch._inductor.codegen.multi_kernel", "MultiKernelCall", "benchmark_sub_kernels"),
    ("torch._inductor.codegen.triton", "TritonScheduling", "benchmark_codegened_module"),
    ("torch._inductor.codegen.triton", "TritonScheduling", "benchmark_combo_kernel"),
)
_TRITON_HEADER_LENGTH = 5  # Between the stream and the arguments: the function, two metadata records and two hooks.


@dataclass
class _Benchmark:
    """The timing of one autotuning candidate. Its first launch is the tool's trial, which sets `is_safe`."""

    is_safe: bool | None = None


class _Binding(NamedTuple):
    """Runs a kernel's launches while `handler` is active and `get_device` returns `device`."""

    handler: Handler
    get_device: Callable[[], int]
    device: int
    run_launch: BoundHandler


class _ThreadState(threading.local):
    tuner: Any = None  # The `CachingAutotuner` whose method is running.
    benchmark: _Benchmark | None = None
    tuning_run: TuningRun | None = None  # Of that tuner, if it has timed a kernel of the user.


_state = _ThreadState()
_compiled_kernels: WeakKeyDictionary[Any, dict[int, CompiledKernel]] = WeakKeyDictionary()  # By launcher and device.
_routed_launchers: WeakSet[Any] = WeakSet()
_routed_tuners: WeakSet[Any] = WeakSet()


def _compile_kernel(tuner: Any, config: Any) -> CompiledKernel:
    """Compile as Inductor does, but for the active driver's target. For the GPU's own target this is a cache hit."""
    function = tuner.fn
    if function.fn is None and getattr(tuner, "_reload_kernel", None):  # A compile worker has pickled it.
        function = tuner._reload_kernel().fn
    metadata = tuner._create_compile_meta(config)
    source = ASTSource(function, metadata["signature"], metadata["constants"], metadata["configs"][0])
    options = tuner._create_compile_options(config, metadata)
    return triton.compile(source, target=driver.active.get_current_target(), options=options)


class _Runner:
    """The replacement for a launcher's `runner`. It launches through a `CompiledKernel`, which a tool intercepts."""

    def __init__(self, launcher: Any, config: Any) -> None:
        scope = launcher.__globals__
        self.original, self._config = scope["runner"], config
        self._own_kernel: CompiledKernel | None = scope.get("bin")  # A static launcher keeps only the machine code.
        self._kernels_by_device = _compiled_kernels.setdefault(launcher, {})
        self._binding: _Binding | None = None  # Of the latest launch.

    def _get_kernel(self, tuner: Any) -> CompiledKernel:
        if (device := driver.active.get_current_device()) not in self._kernels_by_device:
            is_reusable = self._own_kernel and self._own_kernel.metadata.target == driver.active.get_current_target()
            self._kernels_by_device[device] = self._own_kernel if is_reusable else _compile_kernel(tuner, self._config)
        return self._kernels_by_device[device]

    def _get_arguments(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the arguments as Triton's launcher takes them, with a placeholder for each constant."""
        if self._own_kernel:
            return values[_TRITON_HEADER_LENGTH:]
        static_kernel, arguments = self.original.__self__, list(values)
        for index in sorted(static_kernel.full_constexprs):
            arguments.insert(index, None)
        if len(arguments) != len(static_kernel.arg_names):
            raise TypeError("Inductor's static launcher has encoded the kernel's tensor descriptors")
        return tuple(arguments)

    def _run_original(self, *args: Any) -> None:
        with bypass_interception():
            self.original(*args)

    def _run_under_tool(self, x: int, y: int, z: int, stream: int, *values: Any) -> None:
        tuner = _state.tuner
        try:
            compiled, arguments = self._get_kernel(tuner), self._get_arguments(values)
            compiled._init_handles()
        except Exception as error:
            self._run_original(x, y, z, stream, *values)
            report_unchecked(tuner.fn.__name__ if tuner else "an Inductor kernel", describe_error(error))
            return
        if has_launch_hooks():
            compiled[x, y, z](*arguments, stream=stream)
        else:
            handler, get_device = get_active_handler(), get_device_getter()
            self._binding = binding = _Binding(handler, get_device, get_device(), bind_handler(handler, compiled))
            binding.run_launch((int(x), int(y), int(z)), stream, arguments, arguments)

    def __call__(self, *args: Any) -> None:
        benchmark, binding = _state.benchmark, self._binding
        if binding and not benchmark:
            handler, get_device, device, run_launch = binding
            if handler is get_active_handler() and device == get_device() and not has_launch_hooks():
                arguments = self._get_arguments(args[4:])
                run_launch((int(args[0]), int(args[1]), int(args[2])), args[3], arguments, arguments)
                return
        tool = active_tools.current
        if is_bypassed() or (benchmark and benchmark.is_safe):
            self._run_original(*args)
        elif not (benchmark and tool):
            self._run_under_tool(*args)
        elif benchmark.is_safe is None:
            benchmark.is_safe = tool.run_trial(functools.partial(self._run_under_tool, *args))


def _route_launcher(tuner: Any, launcher: Any, config: Any) -> None:
    launcher.__globals__["runner"] = _Runner(launcher, config)
    _routed_launchers.add(launcher)
    _routed_tuners.add(tuner)
    _drop_fast_launcher(tuner)


def _generate_launcher(original: Callable[..., Any], result: Any, /, *args: Any, **kwargs: Any) -> Any:
    launcher = original(result, *args, **kwargs)
    if _state.tuner is not None:  # It may be called before the tuner's method returns.
        _route_launcher(_state.tuner, launcher, result.config)
    return launcher


def _run_tuner(original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if tuner.device_props.type not in ("cuda", "hip"):
        return original(tuner, *args, **kwargs)
    for launcher in tuner.launchers:
        if type(launcher.__globals__["runner"]) is not _Runner:
            _route_launcher(tuner, launcher, launcher.config)
    outer_tuner, _state.tuner = _state.tuner, tuner
    try:
        return original(tuner, *args, **kwargs)
    finally:
        _state.tuner = outer_tuner
        if outer_tuner is not tuner:
            _state.tuning_run = None


def _wrap_run(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def run_tuner(tuner: Any, /, *args: Any, stream: int, **kwargs: Any) -> Any:
        if (interceptor := graph_call_state.interceptor) and not kwargs and interceptor.try_launch(tuner, args, stream):
            return None
        return _run_tuner(original, tuner, *args, stream=stream, **kwargs)

    return run_tuner


def _drop_fast_launcher(tuner: Any) -> None:
    """Discard the copy of the launcher that recent torch releases cache, whose `runner` is a C++ object."""
    if getattr(tuner, "_cached_launcher", None):
        tuner._cached_launcher = None


def _run_candidate(tuner: Any, launcher: Any, /, *args: Any, with_profiler: bool = False, **kwargs: Any) -> None:
    """Run one iteration of Inductor's benchmark. It restores the arguments that Inductor would replace with clones."""
    named_args = (*zip(tuner.fn.arg_names, args, strict=False), *kwargs.items())
    copies = [(arg.data, arg.data.clone()) for name, arg in named_args if name in tuner.mutated_arg_names]
    tuner.reset_to_zero_args(*args, **kwargs)
    interface = tuner.get_device_interface()
    launcher(*args, **kwargs, stream=interface.get_raw_stream(interface.current_device()))
    for tensor, copy in copies:
        tensor.copy_(copy)


def _run_user_trial(tuner: Any, launcher: Any, /, *args: Any, **kwargs: Any) -> bool | None:
    """Run the trial of a `triton.autotune` kernel, whose updates Inductor repeats in place as Triton's tuner does.

    Return whether the candidate can be timed, or None if it is not such a kernel.
    """
    if not (tool := active_tools.current) or not tuner.custom_kernel or is_bypassed():
        return None
    run = _state.tuning_run = _state.tuning_run or TuningRun({})
    call = functools.partial(_run_tuner, _run_candidate, tuner, launcher, *args, **kwargs)
    candidate = Candidate(call, tuner.fn.__name__, None, tuner.mutated_arg_names, launcher.config.all_kwargs(), run)
    return not run.is_finished and tool.run_trial(candidate)


def _benchmark_launcher(original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    _state.benchmark = benchmark = _Benchmark(_run_user_trial(tuner, *args, **kwargs))
    try:
        time = _run_tuner(original, tuner, *args, **kwargs)
    finally:
        _state.benchmark = None
    if benchmark.is_safe is False:
        tuner.save_cache_hook = None  # A configuration selected among untimed candidates must not be cached on disk.
        return UNTIMED_DURATION
    return time


@contextlib.contextmanager
def _hook_tuners(heuristics: Any) -> Iterator[None]:
    try:
        with (
            wrap_attribute(heuristics.CachingAutotuner, "run", _wrap_run),
            hook_function(heuristics.CachingAutotuner, "bench", _benchmark_launcher),
            hook_function(heuristics.CompileResult, "_gen_launcher_code", _generate_launcher),
        ):
            yield
    finally:
        while _routed_launchers:
            scope = _routed_launchers.pop().__globals__
            scope["runner"] = scope["runner"].original
        while _routed_tuners:
            _drop_fast_launcher(_routed_tuners.pop())


def _call_bypassed(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with bypass_interception():
        return original(*args, **kwargs)


@SharedContext
@contextlib.contextmanager
def inductor_hooks() -> Iterator[None]:
    def hook_benchmark(class_name: str, method_name: str, module: Any) -> contextlib.AbstractContextManager[None]:
        return hook_function(getattr(module, class_name), method_name, _call_bypassed)

    with contextlib.ExitStack() as stack:
        stack.enter_context(patch_on_import("torch._inductor.runtime.triton_heuristics", _hook_tuners))
        for module_name, *names in _BENCHMARK_METHODS:
            stack.enter_context(patch_on_import(module_name, functools.partial(hook_benchmark, *names)))
        yield
