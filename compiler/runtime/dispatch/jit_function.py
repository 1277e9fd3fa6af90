"""Generates the dispatcher of a `JITFunction`, which maps arguments to a compiled kernel and launches it.

Its cache key distinguishes at least the launches that Triton's key does. Triton runs the first launch with each key, so
it alone compiles, and reports invalid arguments.
"""

import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from triton import knobs
from triton._C.libtriton import native_specialize_impl
from triton.compiler.compiler import CompiledKernel
from triton.runtime import driver

from tritonkit.compiler.compat.codegen import format_tuple
from tritonkit.compiler.compat.kernel import Grid, Launch
from tritonkit.compiler.runtime.device import get_virtual_driver
from tritonkit.compiler.runtime.dispatch.call_signature import TENSOR_TYPES, Dispatcher, DispatcherWriter
from tritonkit.compiler.runtime.hooks.launch import Handler, get_active_handler, get_kernel
from tritonkit.compiler.runtime.native_launcher import NO_HOOKS

type BoundHandler = Callable[[Grid, int, tuple[Any, ...], tuple[Any, ...]], None]
"""Runs a launch of one kernel, given `grid, stream, args, values`.

`values` is `args` with the address in place of each tensor that is known to be in device memory. A handler that has the
method `bind_kernel(kernel) -> BoundHandler` receives launches in this form, which costs less than a `Launch`.
"""

_MAX_CACHE_ENTRIES = 4096  # For each call signature.
_MISSING = object()
_CHECKED_SETTINGS = (
    "kernel.pre_run_hooks",
    "compilation.instrumentation_mode",
    "runtime.add_stages_inspection_hook",
    "getattr(hook := runtime.launch_enter_hook, 'calls', hook)",
    "getattr(hook := runtime.launch_exit_hook, 'calls', hook)",
)
# Triton distinguishes 1, multiples of 16 and the integer's width. CPython compares integers below 2**30 fastest.
_INTEGER_KEY = "((3 if {0} & 15 else 2) if 1 < {0} < 1073741823 else {0} if 0 <= {0} <= 1 else {1})"
_GRID_LINES = (
    "rank = len(grid)",
    "size = index(grid[0]), index(grid[1]) if rank > 1 else 1, index(grid[2]) if rank > 2 else 1",
)


@dataclass(slots=True)
class _CacheEntry:
    compiled: CompiledKernel
    triton_key: str  # The entry is valid while Triton's cache maps this to `compiled`.
    handler: Handler | None = None
    bound_handler: BoundHandler | None = None  # For `handler`.


def bind_handler(handler: Handler, compiled: CompiledKernel) -> BoundHandler:
    """Return `handler` for launches of the loaded kernel `compiled` that have no Triton launch hooks."""
    kernel = get_kernel(compiled)
    if bind_kernel := getattr(handler, "bind_kernel", None):
        return bind_kernel(kernel)

    def handle_launch(grid: Grid, stream: int, args: tuple[Any, ...], values: tuple[Any, ...]) -> None:
        launch = Launch(kernel, grid, stream, NO_HOOKS, args)
        launch.values = values
        handler(launch)

    return handle_launch


def _rebind_entry(entry: _CacheEntry, handler: Handler) -> _CacheEntry:
    """Return a copy of `entry` for `handler`. Other threads may still use the original with another handler."""
    return _CacheEntry(entry.compiled, entry.triton_key, handler, bind_handler(handler, entry.compiled))


def _replay_grid_function(grid: Any, arguments: dict[str, Any]) -> Callable[[dict[str, Any]], Any]:
    """Return a grid function that repeats the result `grid` and the changes of one that left `arguments`."""
    return lambda triton_arguments: (triton_arguments.update(arguments), grid)[1]


def _iterate_global_checks(writer: DispatcherWriter, kernel: Any) -> Iterator[str]:
    """Yield a condition for each global that `kernel` uses, which is true if its value has changed."""
    for (name, _), (value, scope) in kernel.used_global_vals.items():
        current = f"{writer.bind_constant(scope)}.get({writer.bind_constant(name)}, missing)"
        if type(value) is tl.constexpr:  # Its comparison operator allocates a new `constexpr`.
            current, value = f"getattr({current}, 'value', missing)", value.value
        yield f"{current} != {writer.bind_constant(value)}"


def get_device_getter() -> Callable[[], int]:
    get_device = driver.active.get_current_device
    is_torch_function = get_device is torch.cuda.current_device and not get_virtual_driver()
    return torch._C._cuda_getDevice if is_torch_function else get_device


def compile_jit_dispatcher(writer: DispatcherWriter, kernel: Any) -> Dispatcher | None:
    """Return the dispatcher of the `JITFunction` `kernel`, or None if only Triton can bind the arguments."""
    arguments = {}
    for name, parameter in kernel.signature.parameters.items():
        is_missing = name not in writer.variables and parameter.default is inspect.Parameter.empty
        if is_missing or parameter.kind is inspect.Parameter.VAR_POSITIONAL:
            return None
        arguments[name] = writer.variables.get(name) or writer.bind_constant(parameter.default)
    _ = kernel.cache_key  # This collects `used_global_vals`.
    backend = kernel.device_caches[driver.active.get_current_device()][3]
    annotations = {
        writer.variables.get(each.name): each.annotation_type for each in kernel.params if not each.is_constexpr
    }
    runtime_types = {variable: type for variable, type in writer.types.items() if variable in annotations}

    keys, addresses = ["device", "kernel.debug", "runtime.debug"], dict[str, str]()
    for variable in writer.types:
        value_type, general_key = runtime_types.get(variable), f"specialize(backend, {variable}, False, True, True)"
        is_pointer = (annotations.get(variable) or "*").startswith("*")  # A scalar parameter accepts a 0-d tensor.
        if value_type in (None, bool):  # A `constexpr`, or an option such as `num_warps`.
            keys.append(variable)
        elif value_type is int:
            keys.append(_INTEGER_KEY.format(variable, general_key))
        elif value_type in TENSOR_TYPES and backend.supports_native_tensor_specialization and is_pointer:
            addresses[variable] = f"{variable}_address"
            keys += [f"{variable}.dtype", f"not ({addresses[variable]} := {variable}.data_ptr()) & 15"]
        elif value_type not in (float, type(None)):
            keys.append(general_key)

    active_driver, global_values = map(writer.bind_constant, (driver.active, kernel.used_global_vals))
    writer.emit_exit(
        [f"driver._active is not {active_driver}", f"kernel.used_global_vals is not {global_values}"], "redispatch"
    )
    writer.emit_type_checks(runtime_types)
    # Triton's launcher translates the address of pinned host memory, and rejects memory that the device cannot access.
    device_checks = [] if get_virtual_driver() else [f"{variable}.get_device() != device" for variable in addresses]
    writer.lines.append("device = get_device()")
    writer.emit_exit([*_CHECKED_SETTINGS, *device_checks, *_iterate_global_checks(writer, kernel)], "fall_back")
    is_modified = (f"named[{writer.bind_constant(name)}] is not {variable}" for name, variable in arguments.items())
    writer.lines += [
        "if callable(grid):",
        f" grid = grid(named := {writer.format_dictionary(arguments)})",
        f" if {' or '.join(is_modified) or False}: return fall_back(kernel, replay(grid, named), args, kwargs)",
        "try:",
        f" entry = cache.get(key := {format_tuple(keys)})",
        "except Exception:",  # Such as an unhashable option, or an argument that Triton will reject.
        " key = entry = None",
        "if entry is None or kernel.device_caches[device][0].get(entry.triton_key) is not entry.compiled:",
        " return launch_uncached(kernel, grid, args, kwargs, key)",
        "if (handler := get_active_handler()) is not entry.handler: entry = cache[key] = rebind(entry, handler)",
        *_GRID_LINES,
        f"entry.bound_handler(size, get_stream(device), {format_tuple(arguments.values())}, "
        f"{format_tuple(addresses.get(variable, variable) for variable in arguments.values())})",
        "return entry.compiled",
    ]

    cache: dict[Any, _CacheEntry] = {}
    fall_back = writer.namespace["fall_back"]

    def launch_uncached(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], key: Any) -> Any:
        compiled = fall_back(kernel, grid, args, kwargs)
        if key and type(compiled) is CompiledKernel:
            if len(cache) >= _MAX_CACHE_ENTRIES:
                cache.clear()
            for triton_key, candidate in list(kernel.device_caches[key[0]][0].items()):
                if candidate is compiled:
                    cache[key] = _CacheEntry(compiled, triton_key)
        return compiled

    writer.namespace.update(
        backend=backend,
        cache=cache,
        compilation=knobs.compilation,
        driver=driver,
        get_active_handler=get_active_handler,
        get_device=get_device_getter(),
        get_stream=driver.active.get_current_stream,
        index=operator.index,
        launch_uncached=launch_uncached,
        missing=_MISSING,
        rebind=_rebind_entry,
        replay=_replay_grid_function,
        runtime=knobs.runtime,
        specialize=native_specialize_impl,
    )
    return writer.compile_dispatcher()
