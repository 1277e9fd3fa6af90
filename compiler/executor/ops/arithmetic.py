"""Constants, elementwise arithmetic, comparisons and conversions."""

import operator
import re
from typing import Any

import ml_dtypes
import numpy as np
import torch

from tritonkit.compiler.executor.registry import (
    Function,
    identity,
    implements,
    make_unsupported_error,
    no_op,
    register_functions,
)
from tritonkit.compiler.executor.values import convert_float, to_bits, to_dtype, to_scalar
from tritonkit.compiler.ir.builder import COMPARISONS
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.types import I1, Kind


def _parse_literal(text: str, dtype: np.dtype[Any]) -> Any:
    if text.startswith("0x"):  # The bits of a float that has no short decimal form.
        return to_scalar(int(text, 16), np.dtype(f"i{dtype.itemsize}")).view(dtype)
    return to_scalar(text == "true" if dtype.kind == "b" else int(text) if dtype.kind == "i" else float(text), dtype)


@implements("arith.constant")
def _build_constant(op: Op) -> Function:
    type, dtype = op.result.type, to_dtype(op.result.type)
    text = op.properties["value"].partition(" : ")[0].removeprefix("dense<").removesuffix(">")
    if text.startswith('"'):
        return lambda: np.frombuffer(bytes.fromhex(text[3:-1]), dtype).reshape(type.shape)
    values = [_parse_literal(literal, dtype) for literal in re.findall(r"[^\[\], ]+", text)]
    return lambda: np.array(values, dtype).reshape(type.shape) if len(values) > 1 else values[0]


@implements("ub.poison")
def _build_poison(op: Op) -> Function:
    is_numeric = len(op.results) == 1 and op.result.type.kind in (Kind.INT, Kind.FLOAT, Kind.POINTER, Kind.TENSOR)
    return (lambda: to_scalar(0, to_dtype(op.result.type))) if is_numeric else no_op


def wrap_unsigned(function: Function) -> Function:
    """Return a binary function that applies `function` to the operands reinterpreted as unsigned."""
    return lambda a, b: function(to_bits(a), to_bits(b)).view(a.dtype)


def multiply_high(a: Any, b: Any) -> Any:
    """Return the upper half of the product of two unsigned or two signed integers."""
    width = 8 * a.itemsize
    wide_dtype = object if width == 64 else f"{a.dtype.kind}8"
    return np.asarray(np.asarray(a).astype(wide_dtype) * np.asarray(b).astype(wide_dtype) >> width).astype(a.dtype)[()]


def wrap_float64(function: Function) -> Function:
    """Return a function that applies the torch `function` in float64, and rounds to the last operand's dtype."""

    def apply(*operands: Any) -> Any:
        doubles = (torch.from_numpy(np.array(operand, np.float64)) for operand in operands)
        return function(*doubles).numpy().astype(operands[-1].dtype)[()]

    return apply


def compute_tanh(x: Any) -> Any:
    """NumPy's fp32 `tanh` is a few ulps off near 1, which the `1 + tanh(x)` of a GELU amplifies."""
    if x.dtype != np.float32:
        return np.tanh(x)
    with torch._C.DisableTorchFunction():
        return torch.from_numpy(np.array(x)).tanh_().numpy()[()]


def _split_significand(x: Any) -> tuple[Any, Any]:
    """Return two addends of the `longdouble` `x`, short enough that their products are exact (Veltkamp's method)."""
    scaled = x * (2**32 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def add_to_exact_product(a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c` for widened operands. A product of two fp64 values does not fit in a `longdouble`."""
    product = a * b
    if product.dtype != np.longdouble:
        return product + c
    (a_high, a_low), (b_high, b_low) = _split_significand(a), _split_significand(b)
    error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    return np.where(np.abs(error) > 0, product + c + error, product + c)[()]


def fused_multiply_add(a: Any, b: Any, c: Any) -> Any:
    wide_dtype = np.longdouble if a.itemsize == 8 else np.float64
    return add_to_exact_product(a.astype(wide_dtype), b.astype(wide_dtype), c.astype(wide_dtype)).astype(a.dtype)


register_functions(
    {
        "arith.muli": operator.mul,
        "arith.divsi": lambda a, b: (a - np.fmod(a, b)) // b,
        "arith.divui": wrap_unsigned(operator.floordiv),
        "arith.floordivsi": operator.floordiv,
        "arith.ceildivsi": lambda a, b: -(-a // b),
        "arith.ceildivui": wrap_unsigned(lambda a, b: a // b + (a % b != 0)),
        "arith.remsi": np.fmod,
        "arith.remui": wrap_unsigned(operator.mod),
        "arith.andi": operator.and_,
        "arith.ori": operator.or_,
        "arith.xori": operator.xor,
        "arith.shli": wrap_unsigned(operator.lshift),
        "arith.shrsi": operator.rshift,
        "arith.shrui": wrap_unsigned(operator.rshift),
        "arith.maxsi": np.maximum,
        "arith.minsi": np.minimum,
        "arith.maxui": wrap_unsigned(np.maximum),
        "arith.minui": wrap_unsigned(np.minimum),
        "tt.mulhiui": wrap_unsigned(multiply_high),
        "math.absi": np.abs,
        "tt.precise_divf": operator.truediv,
        "tt.approx_divf": operator.truediv,
        "arith.remf": np.fmod,
        "arith.maxnumf": np.fmax,
        "arith.minnumf": np.fmin,
        "arith.maximumf": np.maximum,
        "arith.minimumf": np.minimum,
        "math.absf": np.abs,
        "math.ceil": np.ceil,
        "math.floor": np.floor,
        "math.cos": np.cos,
        "math.sin": np.sin,
        "math.tanh": compute_tanh,
        "math.erf": wrap_float64(torch.erf),
        "math.exp": np.exp,
        "math.exp2": np.exp2,
        "math.log": np.log,
        "math.log2": np.log2,
        "math.sqrt": np.sqrt,
        "tt.precise_sqrt": np.sqrt,
        "math.rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
        "math.fma": fused_multiply_add,
    }
)


_FLOAT_OPERATORS: dict[str, Function] = {
    "arith.addf": operator.add,
    "arith.subf": operator.sub,
    "arith.mulf": operator.mul,
    "arith.divf": operator.truediv,
}


@implements(*_FLOAT_OPERATORS)
def _build_float_operator(op: Op) -> Function:
    """NumPy's fp16 arithmetic is not vectorized. fp32 has enough bits that rounding twice gives the same result."""
    function, dtype, wide_dtype = _FLOAT_OPERATORS[op.name], to_dtype(op.result.type), np.dtype(np.float32)
    if dtype != np.float16:
        return function
    return lambda a, b: convert_float(function(convert_float(a, wide_dtype), convert_float(b, wide_dtype)), dtype)


_PACKED_OPERATIONS: list[Function] = [np.add, np.subtract, np.multiply, lambda a, b, c: a * b + c, np.fmin, np.fmax]


@implements("ttng.packed_arith")
def _build_packed_arithmetic(op: Op) -> Function:
    """Gluon's `add2` and the like, by `op_kind`."""
    function, dtype = _PACKED_OPERATIONS[op.get_integer("op_kind")], to_dtype(op.result.type)
    if any(value.type.element.bits == 8 for value in (*op.operands, op.result)):
        raise make_unsupported_error("packed arithmetic in fp4 or fp8")
    return lambda *operands: function(*(operand.astype(np.float64) for operand in operands)).astype(dtype)


@implements("arith.negf")
def _build_negate(op: Op) -> Function:
    """NumPy's negation of fp16 and bf16 is not vectorized."""
    return (lambda x: (to_bits(x) ^ 0x8000).view(x.dtype)) if op.result.type.element.bits == 16 else operator.neg


@implements("arith.addi", "arith.subi")
def _build_add_or_subtract(op: Op) -> Function:
    return operator.xor if op.result.type.element == I1 else operator.add if op.name == "arith.addi" else operator.sub


@implements("tt.addptr")
def _build_addptr(op: Op) -> Function:
    itemsize = np.int64(op.result.type.pointee.itemsize)
    return lambda pointer, offset: pointer + offset * itemsize


@implements("tt.clampf")
def _build_clamp(op: Op) -> Function:
    if op.get_integer("propagateNan"):
        return lambda x, low, high: np.minimum(np.maximum(x, low), high)
    return lambda x, low, high: np.fmin(np.fmax(x, low), high)


@implements("arith.select")
def _build_select(_: Op) -> Function:
    return lambda condition, a, b: np.where(condition, a, b) if condition.ndim else a if condition else b


_RELATIONS: dict[str, Function] = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_FLOAT_COMPARISONS = "false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true".split()


@implements("arith.cmpi")
def _build_cmpi(op: Op) -> Function:
    predicate = COMPARISONS[op.get_integer("predicate")]
    relation = _RELATIONS[predicate[-2:]]
    if predicate[0] == "u":
        return lambda a, b: relation(to_bits(a), to_bits(b))
    if predicate[0] == "s" and op.operands[0].type.element == I1:  # As a signed bit, true is -1.
        return lambda a, b: relation(b, a)
    return relation


@implements("arith.cmpf")
def _build_cmpf(op: Op) -> Function:
    predicate = _FLOAT_COMPARISONS[op.get_integer("predicate")]
    special: dict[str, Function] = {
        "false": lambda a, b: np.False_,
        "true": lambda a, b: np.True_,
        "ord": lambda a, b: (a == a) & (b == b),
        "uno": lambda a, b: (a != a) | (b != b),
        "one": lambda a, b: (a < b) | (a > b),
    }
    if predicate in special:
        return special[predicate]
    relation = _RELATIONS[predicate[1:]]
    return relation if predicate[0] == "o" else lambda a, b: relation(a, b) | (a != a) | (b != b)


@implements("arith.extsi", "arith.sitofp", "arith.extf", "arith.truncf")
def _build_signed_cast(op: Op) -> Function:
    dtype = to_dtype(op.result.type)
    if op.operands[0].type.element == I1:
        return lambda x: (-x.astype(np.int8)).astype(dtype)
    if op.name in ("arith.extf", "arith.truncf"):
        return lambda x: convert_float(x, dtype)
    return lambda x: x.astype(dtype)


@implements("arith.extui", "arith.uitofp")
def _build_unsigned_cast(op: Op) -> Function:
    dtype = to_dtype(op.result.type)
    return lambda x: to_bits(x).astype(dtype)


@implements("arith.trunci")
def _build_trunci(op: Op) -> Function:
    dtype = to_dtype(op.result.type)
    return (lambda x: (x & 1).astype(bool)) if dtype.kind == "b" else lambda x: x.astype(dtype)


def convert_saturating(x: Any, dtype: np.dtype[Any]) -> Any:
    """Convert floats to the integer `dtype` as the hardware does: round toward zero, clamp, and map NaN to 0."""
    limits, wide = np.iinfo(dtype), np.nan_to_num(x.astype(np.float64))
    return np.where(wide >= limits.max, dtype.type(limits.max), np.maximum(wide, limits.min).astype(dtype))[()]


@implements("arith.fptosi", "arith.fptoui")
def _build_float_to_integer(op: Op) -> Function:
    dtype = to_dtype(op.result.type)
    if dtype.kind == "b":
        return lambda x: x != 0
    # The hardware converts to at least 16 bits, of which an 8-bit result keeps the low ones.
    hardware_dtype = np.dtype(f"{'u' if op.name == 'arith.fptoui' else 'i'}{max(dtype.itemsize, 2)}")
    return lambda x: convert_saturating(x, hardware_dtype).astype(dtype)


def round_toward_zero(x: Any, dtype: np.dtype[Any]) -> Any:
    nearest = x.astype(dtype)
    is_rounded_away = np.abs(nearest.astype(np.float64)) > np.abs(x.astype(np.float64))
    return (to_bits(nearest) - is_rounded_away).view(dtype)


@implements("tt.fp_to_fp")
def _build_fp_to_fp(op: Op) -> Function:
    dtype, is_toward_zero = to_dtype(op.result.type), op.get_integers("rounding") == [0]
    max_value = float(ml_dtypes.finfo(dtype).max)

    def convert(x: Any) -> Any:
        x = x.astype(np.float32) if x.itemsize < 4 else x
        if dtype.itemsize == 1:  # Conversions to fp8 saturate.
            x = np.clip(x, -max_value, max_value)
        return round_toward_zero(x, dtype) if is_toward_zero else x.astype(dtype)

    return convert


@implements("tt.bitcast", "arith.bitcast", "tt.int_to_ptr", "tt.ptr_to_int")
def _build_bitcast(op: Op) -> Function:
    dtype = to_dtype(op.result.type)
    return identity if dtype == to_dtype(op.operands[0].type) else lambda x: x.view(dtype)
