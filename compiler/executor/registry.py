"""The registry of op implementations.

An implementation is a factory that is called once per op, at translation time. It returns the function that maps
operand values to result values each time the op runs. Each region of the op is passed to that function as a callable,
before the operands.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.ir.nodes import Op

Function = Callable[..., Any]
FunctionFactory = Callable[[Op], Function]


class CallKind(enum.Enum):
    """The calling convention of an op's function."""

    OPERANDS = enum.auto()  # `function(*operands)`. Without operands, it is evaluated once, at translation time.
    PROGRAM = enum.auto()  # `function(program, *operands)`.
    COROUTINE = enum.auto()  # `yield from function(program, *operands)`, which may block.


class Implementation(NamedTuple):
    factory: FunctionFactory
    call_kind: CallKind


_IMPLEMENTATIONS: dict[str, Implementation] = {}


def implements(*names: str, call_kind: CallKind = CallKind.OPERANDS) -> Callable[[FunctionFactory], FunctionFactory]:
    """Return a decorator that registers a factory for the ops `names`."""

    def register(factory: FunctionFactory) -> FunctionFactory:
        _IMPLEMENTATIONS.update(dict.fromkeys(names, Implementation(factory, call_kind)))
        return factory

    return register


def register_functions(functions: dict[str, Function]) -> None:
    """Register `functions` by op name, for ops whose behavior does not depend on their types or attributes."""

    def get_function(op: Op) -> Function:
        return functions[op.name]

    implements(*functions)(get_function)


def make_unsupported_error(feature: str) -> UnsupportedKernel:
    return UnsupportedKernel(f"the CPU executor cannot run {feature}: check this kernel on a GPU")


def get_implementation(op: Op) -> Implementation:
    if op.name not in _IMPLEMENTATIONS:
        raise make_unsupported_error(op.name)
    return _IMPLEMENTATIONS[op.name]


def identity(value: Any) -> Any:
    return value


def no_op(*_: Any) -> None:
    return None
