"""Reports `invalid-assumption` for a false `tl.multiple_of` on one of the kernel's own parameters.

Triton leaves no trace of such a hint in the IR, so it is read from the kernel's Python source.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import triton.language as tl

from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.findings.records import Finding, Kind, Severity
from tritonkit.compiler.gsan.checks.interface import ModuleCopy, Selection, ValueTest
from tritonkit.compiler.gsan.violations import Violation
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.types import I1
from tritonkit.compiler.runtime.tensor_extents import HOST_ALIGNMENT

if TYPE_CHECKING:
    from tritonkit.compiler.gsan.launch_info import LaunchInfo

_FUNCTION_NAME = "multiple_of"


class _ArgumentHint(NamedTuple):
    name: str
    divisor: int
    line_offset: int  # From the line of the kernel's `def`.


def _get_hinted_name(node: ast.AST) -> str | None:
    match node:
        case ast.Call(ast.Attribute(attr=function) | ast.Name(function), [ast.Name(name), _]):
            return name if function == _FUNCTION_NAME else None
    return None


class _HintFinder(ast.NodeVisitor):
    """Collects the hints that run unconditionally, on names that still hold an argument."""

    def __init__(self, names: set[str], constants: dict[str, Any]) -> None:
        self._names, self._constants = names, constants
        self.hints: list[_ArgumentHint] = []

    def _evaluate_constant(self, node: ast.expr) -> Any | None:
        """Return the value of `node` if it only applies operators to literals and `constexpr` values."""
        for each in ast.walk(node):
            is_unknown_name = isinstance(each, ast.Name) and each.id not in self._constants
            if is_unknown_name or isinstance(each, ast.Call | ast.Attribute):
                return None
        try:
            return eval(compile(ast.Expression(node), "<constexpr>", "eval"), dict(self._constants))
        except (ArithmeticError, LookupError, TypeError):
            return None

    def _discard_assigned_names(self, node: ast.AST) -> None:
        for each in ast.walk(node):
            if isinstance(each, ast.Return):
                self._names.clear()
            elif isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
                self._names.discard(each.id)

    def generic_visit(self, node: ast.AST) -> None:
        match node:
            case ast.If() | ast.IfExp() if (condition := self._evaluate_constant(node.test)) is not None:
                branch = node.body if condition else node.orelse
                for each in branch if isinstance(branch, list) else [branch]:
                    self.visit(each)
            case ast.If() | ast.IfExp() | ast.For() | ast.While() | ast.Return() | ast.Name():
                self._discard_assigned_names(node)
            case ast.Assign(value=value) | ast.AugAssign(value=value):
                self.visit(value)
                self._discard_assigned_names(node)
            case ast.Call(args=[_, divisor_node]) if (name := _get_hinted_name(node)) and name in self._names:
                if isinstance(divisor := self._evaluate_constant(divisor_node), int) and divisor > 1:
                    self.hints.append(_ArgumentHint(name, divisor, node.lineno - 1))
            case _:
                super().generic_visit(node)


@cache_per_kernel
def _find_argument_hints(kernel: Kernel) -> list[_ArgumentHint]:
    function: Any = getattr(kernel.compiled.src, "fn", None)
    if _FUNCTION_NAME not in getattr(function, "src", ""):
        return []
    names = function.arg_names
    constants = {name: value for name, value in function.__globals__.items() if isinstance(value, tl.constexpr)}
    constants = {name: value for name, value in constants.items() if name not in names}
    constants |= {names[path[0]]: value for path, value in kernel.compiled.src.constants.items() if len(path) == 1}
    finder = _HintFinder(set(names), {name: getattr(value, "value", value) for name, value in constants.items()})
    finder.visit(function.parse())
    return finder.hints


def _get_argument_value(launch_info: LaunchInfo, name: str) -> int:
    """Return the integer or the address that the parameter `name` receives, or 0 if it receives neither."""
    if launch_info.parameter_names.count(name) != 1:
        return 0
    position = launch_info.parameter_names.index(name)
    extent = launch_info.extents.get(position)
    return extent.start if extent else launch_info.scalar_arguments[position]


def _is_hint_true(launch_info: LaunchInfo, hint: _ArgumentHint) -> bool:
    """Return whether `hint` holds, or would hold if a host allocation had the alignment of one on a GPU."""
    if _get_argument_value(launch_info, hint.name) % hint.divisor == 0:
        return True
    extent = launch_info.extents.get(launch_info.parameter_names.index(hint.name))
    if not extent or extent.storage_start % HOST_ALIGNMENT != 0:
        return False
    return (extent.start - extent.storage_start) % hint.divisor == 0


class ArgumentHintCheck:
    """The detail of a selection is the index of its false hint."""

    def select_ops(self, launch_info: LaunchInfo) -> Iterator[Selection]:
        for index, hint in enumerate(_find_argument_hints(launch_info.kernel_info.kernel)):
            if not _is_hint_true(launch_info, hint):
                yield Selection(launch_info.kernel_info.module.kernel, (index,))

    def emit_conditions(self, selection: Selection, copy: ModuleCopy) -> Iterator[ValueTest]:
        builder = Builder(copy.get_op(selection.op.get_body().ops[0]))
        yield ValueTest(0, builder, builder.constant(1, I1))

    def diagnose_violation(
        self, launch_info: LaunchInfo, selection: Selection, rule: int, violation: Violation
    ) -> Finding:
        kernel = launch_info.kernel_info.kernel
        hint = _find_argument_hints(kernel)[selection.detail[0]]
        position, value = launch_info.parameter_names.index(hint.name), _get_argument_value(launch_info, hint.name)
        access = launch_info.describe_access(selection.op, _FUNCTION_NAME, violation.program, position)
        access = replace(access, line=access.line and access.line + hint.line_offset)
        message = (
            f"tl.multiple_of({hint.name}, {hint.divisor}) is false: the argument is "
            f"{hex(value) if position in launch_info.extents else value}, "
            f"which leaves the remainder {value % hint.divisor}"
        )
        return Finding(
            Kind.INVALID_ASSUMPTION, Severity.ERROR, kernel.name, message, (access,), violation.occurrence_count
        )
