"""The form of one call of a kernel, and the code that recognizes it and unpacks its arguments."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from tritonkit.compiler.compat.codegen import compile_function, format_tuple
from tritonkit.compiler.runtime.reentrancy import disable_dynamo

type Dispatcher = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]
"""Takes `kernel, grid, args, kwargs`, and has the effect and result of `kernel[grid](*args, **kwargs)`."""

TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)


class DispatcherWriter:
    """Builds the dispatcher for one call signature: the number of arguments, their keywords and their types.

    Only generated names reach `exec`. `variables` maps each argument's name to its local variable, and `types` maps the
    variable to its type. For any other signature the dispatcher calls `redispatch`. It can also call `fall_back`.
    """

    def __init__(self, names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any], **namespace: Any) -> None:
        self.namespace = namespace
        positional = [f"argument{index}" for index in range(len(args))]
        keywords = [f"keyword{index}" for index in range(len(kwargs))]
        self.variables = dict(zip(names, positional, strict=False)) | dict(zip(kwargs, keywords, strict=True))
        self.types = dict(zip(positional + keywords, map(type, (*args, *kwargs.values())), strict=True))
        self.lines: list[str] = []
        has_other_keywords = f"(*kwargs,) != {self.bind_constant(tuple(kwargs))}" if kwargs else "kwargs"
        self.emit_exit([f"len(args) != {len(args)}", has_other_keywords], "redispatch")
        self.lines.append(f"{format_tuple(positional)} = args")
        if kwargs:
            self.lines.append(f"{format_tuple(keywords)} = kwargs.values()")

    def bind_constant(self, value: Any) -> str:
        """Return the name of a new global that holds `value`."""
        self.namespace[name := f"constant{len(self.namespace)}"] = value
        return name

    def emit_exit(self, conditions: Iterable[str], function_name: str) -> None:
        """Emit a tail call of `function_name` with the dispatcher's arguments, if any of `conditions` is true."""
        if condition := " or ".join(conditions):
            self.lines.append(f"if {condition}: return {function_name}(kernel, grid, args, kwargs)")

    def emit_type_checks(self, variables: Iterable[str]) -> None:
        checks = (f"type({variable}) is not {self.bind_constant(self.types[variable])}" for variable in variables)
        self.emit_exit(checks, "redispatch")

    def format_dictionary(self, expressions: Mapping[str, str]) -> str:
        return f"{{{', '.join(f'{self.bind_constant(key)}: {value}' for key, value in expressions.items())}}}"

    def compile_dispatcher(self) -> Dispatcher:
        return disable_dynamo(compile_function("kernel, grid, args, kwargs", self.lines, self.namespace))
