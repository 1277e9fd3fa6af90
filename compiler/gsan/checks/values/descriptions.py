"""Describes ops and their values in findings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import ml_dtypes

from tritonkit.compiler.executor.values import to_dtype
from tritonkit.compiler.findings.records import Access
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.types import Type

if TYPE_CHECKING:
    from tritonkit.compiler.gsan.launch_info import LaunchInfo

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "remainder": "%"}
_OP_NAMES = {
    name: description
    for description, names in {
        "add": "addf",
        "subtract": "subf",
        "multiply": "mulf",
        "divide": "divf precise_divf approx_divf divsi divui floordivsi ceildivsi ceildivui",
        "remainder": "remf remsi remui",
        "convert": "truncf fp_to_fp sitofp uitofp fptosi fptoui",
        "sqrt": "precise_sqrt",
        "dot": "dot_scaled warp_group_dot tc_gen5_mma tc_gen5_mma_scaled",
        "reduction": "reduce",
        "loop": "for while",
        "choice": "select",
        "assembly": "elementwise_inline_asm",
        "maximum": "maxnumf maximumf maxsi",
        "minimum": "minnumf minimumf minsi minui",
    }.items()
    for name in names.split()
}
_TYPE_NAMES = {"f16": "float16", "bf16": "bfloat16"}


def get_op_description(op: Op) -> str:
    """Return a short name for the arithmetic `op`, such as `multiply` or `exp`."""
    name = op.get_string("symbol").removeprefix("__nv_") or op.name.rpartition(".")[2]
    return _OP_NAMES.get(name, name)


def format_overflow(subject: str, type: Type) -> str:
    maximum = float(ml_dtypes.finfo(to_dtype(type)).max)
    return f"{subject} overflows {_TYPE_NAMES[type.element.text]} (maximum {maximum:.6g})"


def format_number(value: Any) -> str:
    if value.dtype.kind in "iub":
        return str(int(value))
    return "NaN" if math.isnan(value) else f"{float(value):.6g}"


def format_operation(op: Op, operands: Sequence[Any]) -> str:
    """Return `op` applied to the NumPy scalars `operands`, as in `300 * 300` or `exp(120)`."""
    name, numbers = get_op_description(op), list(map(format_number, operands))
    if name in _OPERATORS:
        return f" {_OPERATORS[name]} ".join(numbers)
    return f"the conversion of {numbers[0]}" if name == "convert" else f"{name}({', '.join(numbers)})"


def describe_op(launch_info: LaunchInfo, op: Op, program: int) -> Access:
    """Return the `Access` record of `op`. That of a global access names its argument, if it can address only one."""
    site = next((site for site in launch_info.kernel_info.sites if site.access.op is op), None)
    if not site:
        return launch_info.describe_access(op, get_op_description(op), program)
    position = site.origins[0] if len(site.origins) == 1 and not site.has_unknown_provenance else None
    return launch_info.describe_access(op, str(site.access.kind), program, position)


def format_access(access: Access) -> str:
    """Return a phrase such as `the store to out` or `the reduction`."""
    preposition = "of" if access.op == "load" else "to"
    return f"the {access.op}" + f" {preposition} {access.argument}" * bool(access.argument)
