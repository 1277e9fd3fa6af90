"""The register file of many lanes, and the operands that name its registers."""

import ast
import contextlib
import operator
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from tritonkit.compiler.executor.ptx.operations import DTYPES
from tritonkit.compiler.executor.ptx.parser import split_operand_members
from tritonkit.compiler.executor.registry import make_unsupported_error
from tritonkit.compiler.executor.values import Array, to_bits

Registers = defaultdict[str, Array]
"""64 bits for each lane, by the register's name. A signed result is sign-extended, and a read truncates."""
Reader = Callable[[Registers, Array], Array]
Writer = Callable[[Registers, Array, Array], None]

_NAME = re.compile(r"[$%A-Za-z_][\w$]*|%\w+\.[xyz]")
_OCTAL_PREFIX = re.compile(r"\b0(?=\d)")
_FLOAT_BITS = re.compile(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}")
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_ADDRESS = re.compile(r"\[([^+\]]+)(?:\+(-?\w+))?\]")
_OPERATORS: dict[type, Callable[..., int]] = {
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: lambda value, amount: value << amount % 64,
    ast.RShift: lambda value, amount: value >> amount % 64,
}


def create_registers(lane_count: int) -> Registers:
    return defaultdict(lambda: np.zeros(lane_count, np.uint64))


def to_words(values: Array) -> Array:
    """Return the register contents for `values`."""
    return (values if values.dtype.kind in "iub" else to_bits(values)).astype(np.uint64)


def from_words(words: Array, dtype: np.dtype[Any]) -> Array:
    return words & 1 == 1 if dtype.kind == "b" else words.astype(f"u{dtype.itemsize}", copy=False).view(dtype)


def _evaluate_expression(node: ast.expr) -> int:
    """Return the value of a constant integer expression. These operators have the same precedence in Python and PTX."""
    match node:
        case ast.Constant(int(value)):
            return value
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate_expression(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate_expression(left), _evaluate_expression(right))
    raise SyntaxError(ast.dump(node))


def _parse_constant(operand: str, dtype: np.dtype[Any]) -> Array:
    is_float = dtype.kind not in "iub"
    if _FLOAT_BITS.fullmatch(operand) and len(operand) == 2 + 2 * dtype.itemsize:
        return from_words(np.array([int(operand[2:], 16)], np.uint64), dtype)
    if _FLOAT_BITS.fullmatch(operand) and is_float:
        return (
            np.array([int(operand[2:], 16)], f"u{len(operand) // 2 - 1}")
            .view(f"f{len(operand) // 2 - 1}")
            .astype(dtype)
        )
    if _DECIMAL.fullmatch(operand) and is_float:
        return np.array([float(operand)], dtype)
    if not is_float:
        with contextlib.suppress(SyntaxError):
            expression = ast.parse(_OCTAL_PREFIX.sub("0o", operand.replace("U", "")), mode="eval").body
            return from_words(np.array([_evaluate_expression(expression) % (1 << 64)], np.uint64), dtype)
    raise make_unsupported_error(f"the PTX operand {operand!r}")


def compile_reader(operand: str, type_name: str) -> Reader:
    """Return a reader of `operand` as `type_name`. A vector is packed into one value, first member lowest."""
    dtype = DTYPES[type_name]
    if operand.startswith("{"):
        width = 8 * dtype.itemsize // len(members := split_operand_members(operand))
        readers = [compile_reader(member, f"b{width}") for member in members]
        return lambda *state: from_words(
            np.bitwise_or.reduce([to_words(read(*state)) << width * index for index, read in enumerate(readers)]), dtype
        )
    if operand.startswith("!") and dtype.kind == "b":
        read = compile_reader(operand[1:], type_name)
        return lambda registers, lanes: ~read(registers, lanes)
    if _NAME.fullmatch(operand) and operand != "WARP_SZ":
        return lambda registers, lanes: from_words(registers[operand][lanes], dtype)
    constant = _parse_constant(operand, dtype)
    return lambda _, lanes: constant.repeat(len(lanes))


def compile_writer(operand: str) -> Writer:
    """Return a writer to `operand`. A vector's members receive equal slices of the value, lowest bits first."""
    if not all(map(_NAME.fullmatch, members := split_operand_members(operand))):
        raise make_unsupported_error(f"the PTX operand {operand!r}")

    def write(registers: Registers, lanes: Array, values: Array) -> None:
        words = to_words(values)
        for index, member in enumerate(members):
            registers[member][lanes] = words >> 8 * values.itemsize // len(members) * index if index else words

    return write


def compile_predicate_writer(operand: str) -> Writer:
    """Return a writer of two rows of predicates to the `operand` "p|q", or of the first row to "p"."""
    writers = list(map(compile_writer, operand.split("|")))

    def write_rows(registers: Registers, lanes: Array, rows: Array) -> None:
        for write, row in zip(writers, rows, strict=False):
            write(registers, lanes, row)

    return write_rows


def parse_address(operand: str) -> tuple[str, int]:
    """Return the base and the byte offset of `[base + offset]`."""
    if not (match := _ADDRESS.fullmatch(operand)):
        raise make_unsupported_error(f"the PTX address {operand!r}")
    return match[1], int(match[2] or "0", 0)
