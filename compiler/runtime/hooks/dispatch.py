"""Hooks that replace Triton's general dispatch of `kernel[grid](...)` with generated dispatchers.

They change only the host time of a launch: it reaches the active handler of `hooks/launch.py` either way.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from triton.runtime import driver
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction, KernelInterface

from tritonkit.compiler.findings.stacks import is_library_file
from tritonkit.compiler.runtime.dispatch.call_signature import Dispatcher, DispatcherWriter
from tritonkit.compiler.runtime.dispatch.decorators import compile_autotuner_dispatcher, compile_heuristics_dispatcher
from tritonkit.compiler.runtime.dispatch.jit_function import compile_jit_dispatcher
from tritonkit.compiler.runtime.patching import SharedContext, wrap_attribute
from tritonkit.compiler.runtime.reentrancy import disable_dynamo

_MAX_CALL_SIGNATURES = 64  # For each kernel.
_COMPILERS: dict[type, Callable[[DispatcherWriter, Any], Dispatcher | None]] = {
    JITFunction: compile_jit_dispatcher,
    Autotuner: compile_autotuner_dispatcher,
    Heuristics: compile_heuristics_dispatcher,
}
_original_runs: dict[type, Callable[..., Any]] = {}


def _get_base_class(kernel: Any) -> type:
    return next(base for base in _COMPILERS if isinstance(kernel, base))


def _fall_back(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _original_runs[_get_base_class(kernel)](kernel, *args, grid=grid, warmup=False, **kwargs)


def _redispatch(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Launch `kernel` with the dispatcher for this call signature, which then receives its next launch first."""
    dispatchers = kernel.__dict__.setdefault("_tritonkit_dispatchers", {})
    global_values = getattr(kernel, "used_global_vals", None)
    signature = driver.active, id(global_values), *map(type, args), *kwargs, *map(type, kwargs.values())
    if not (dispatcher := dispatchers.get(signature)):
        if len(dispatchers) >= _MAX_CALL_SIGNATURES:
            dispatchers.clear()
        functions = {"dispatch": _dispatch, "redispatch": _redispatch, "fall_back": _fall_back}
        # The dispatcher references `global_values`, so that its id is not reused.
        writer = DispatcherWriter(kernel.arg_names, args, kwargs, global_values=global_values, **functions)
        dispatcher = dispatchers[signature] = _COMPILERS[_get_base_class(kernel)](writer, kernel) or _fall_back
    if dispatcher is not _fall_back:  # It would not pass on calls with another signature.
        kernel._tritonkit_dispatcher = dispatcher
    return dispatcher(kernel, grid, args, kwargs)


def _dispatch(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Launch `kernel`. Its `run` is called only if that is not the hook, as in a subclass or after the block."""
    if getattr(kernel.run, "__func__", None) is not _run:
        return kernel.run(*args, grid=grid, warmup=False, **kwargs)
    return kernel.__dict__.get("_tritonkit_dispatcher", _redispatch)(kernel, grid, args, kwargs)


@disable_dynamo
def _run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    if warmup:
        return _original_runs[_get_base_class(kernel)](kernel, *args, grid=grid, warmup=True, **kwargs)
    return kernel.__dict__.get("_tritonkit_dispatcher", _redispatch)(kernel, grid, args, kwargs)


@disable_dynamo
def _bind_grid(kernel: Any, grid: Any) -> Callable[..., Any]:
    def launch(*args: Any, **kwargs: Any) -> Any:
        attributes = kernel.__dict__
        if type(kernel).run is _run and "run" not in attributes:  # The common case of `_dispatch`, inlined for speed.
            return attributes.get("_tritonkit_dispatcher", _redispatch)(kernel, grid, args, kwargs)
        return _dispatch(kernel, grid, args, kwargs)

    return launch


disable_dynamo(_bind_grid(None, None))  # All of its results share one code object.


def _replace_method(replacement: Callable[..., Any], original: Any) -> Any:
    """Return `replacement`, unless `original` is another library's patch, which must see every launch."""
    code = getattr(original, "__code__", None)
    return replacement if code and is_library_file(code.co_filename) else original


def _replace_run(base: type, original: Any) -> Any:
    if original is not _run:  # A library that patched `run` inside an earlier block may have restored the hook.
        _original_runs[base] = original
    return _replace_method(_run, original)


@SharedContext
@contextlib.contextmanager
def dispatch_hooks() -> Iterator[None]:
    """Enter this after any other hook of `run`, which then sees only the launches that a dispatcher passes on."""
    with contextlib.ExitStack() as stack:
        for base in _COMPILERS:
            stack.enter_context(wrap_attribute(base, "run", functools.partial(_replace_run, base)))
        stack.enter_context(
            wrap_attribute(KernelInterface, "__getitem__", functools.partial(_replace_method, _bind_grid))
        )
        yield
