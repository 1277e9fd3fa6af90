"""Compilation of the Python functions that are generated for the launch path."""

import marshal
import pickle
import types
from collections.abc import Callable, Iterable
from typing import Any

_FILE_NAME = f"{__file__}:<generated>"  # Inside the package, so that the stack of a finding omits these frames.


def compile_function(parameters: str, lines: Iterable[str], namespace: dict[str, Any]) -> Callable[..., Any]:
    """Return a function with `parameters`, the body `lines` and the globals `namespace`."""
    source = "\n ".join([f"def run_generated({parameters}):", *lines])
    exec(compile(source, _FILE_NAME, "exec"), namespace)
    function: Callable[..., Any] = namespace.pop("run_generated")
    return function


def _restore_function(code: bytes, namespace: dict[str, Any]) -> Callable[..., Any]:
    """The process that stored `code` may have had the package in another directory."""
    return types.FunctionType(marshal.loads(code).replace(co_filename=_FILE_NAME), namespace)


class FunctionPickler(pickle.Pickler):
    """A pickler that also accepts the results of `compile_function`, for a process with the same interpreter."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not types.FunctionType or value.__code__.co_filename != _FILE_NAME:
            return NotImplemented
        namespace = {name: each for name, each in value.__globals__.items() if name != "__builtins__"}
        return _restore_function, (marshal.dumps(value.__code__), namespace)


def format_tuple(expressions: Iterable[str]) -> str:
    """Return the source of a tuple of `expressions`, which is also valid as the target of an assignment."""
    return f"({''.join(f'{expression}, ' for expression in expressions)})"
