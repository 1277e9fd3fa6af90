"""Generates the dispatchers of `triton.heuristics` and `triton.autotune`, which add arguments for an inner kernel."""

import functools
from typing import Any

from tritonkit.compiler.compat.codegen import format_tuple
from tritonkit.compiler.runtime.dispatch.call_signature import TENSOR_TYPES, Dispatcher, DispatcherWriter

_TYPES_WITHOUT_DTYPE = (int, float, bool, str, type(None))


def _format_named_arguments(writer: DispatcherWriter) -> str:
    """Return the source of the dictionary that Triton passes to a heuristic or to a configuration's `pre_hook`."""
    return writer.format_dictionary(writer.variables | {"grid": "grid", "warmup": "False"})


def compile_heuristics_dispatcher(writer: DispatcherWriter, _: Any) -> Dispatcher:
    writer.lines += [
        f"named = {_format_named_arguments(writer)}",
        "for name, heuristic in kernel.values.items(): named[name] = kwargs[name] = heuristic(named.copy())",
        "return dispatch(kernel.fn, grid, args, kwargs)",
    ]
    return writer.compile_dispatcher()


def _get_dtype_names(value: Any) -> tuple[str, ...]:
    return (str(value.dtype),) if hasattr(value, "dtype") else ()


def compile_autotuner_dispatcher(writer: DispatcherWriter, tuner: Any) -> Dispatcher:
    """Return a dispatcher that reads the configuration from `tuner.cache`. Triton tunes for a key that it lacks."""
    variables = {name: variable for name, variable in writer.variables.items() if name in tuner.arg_names}
    keys = [variables[name] for name in tuner.keys if name in variables]
    for variable in variables.values():
        if writer.types[variable] in TENSOR_TYPES:
            keys.append(f"get_name({variable}.dtype)")
        elif writer.types[variable] not in _TYPES_WITHOUT_DTYPE:
            keys.append(f"*get_dtype_names({variable})")
    writer.emit_type_checks(variables.values())
    writer.emit_exit([f"kernel.keys != {writer.bind_constant(tuner.keys[:])}"], "fall_back")
    writer.lines.append(
        f"config = kernel.cache.get({format_tuple(keys)}) if len(kernel.configs) > 1 else kernel.configs[0]"
    )
    # Triton rejects a keyword that both the call and the configuration set.
    has_conflict = "len(merged := kwargs | (tuned := config.all_kwargs())) != len(kwargs) + len(tuned)"
    writer.emit_exit(["config is None", has_conflict], "fall_back")
    writer.lines += [
        "kernel.best_config = config",
        "if config.pre_hook is not None:",
        f" config.pre_hook({_format_named_arguments(writer)} | tuned)",
        " merged = dict(kwargs, **config.all_kwargs())",
        "return dispatch(kernel.fn, grid, args, merged)",
    ]
    writer.namespace.update(get_name=functools.cache(str), get_dtype_names=_get_dtype_names)
    return writer.compile_dispatcher()
