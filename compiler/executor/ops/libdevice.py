"""NVIDIA's libdevice, which `tl.extra.libdevice` calls."""

import ctypes
import functools
import math
import operator
import re
from typing import Any

import numpy as np
import torch

from tritonkit.compiler.executor.ops.arithmetic import (
    add_to_exact_product,
    compute_tanh,
    convert_saturating,
    fused_multiply_add,
    multiply_high,
    round_toward_zero,
    wrap_float64,
    wrap_unsigned,
)
from tritonkit.compiler.executor.registry import Function, identity, implements, make_unsupported_error
from tritonkit.compiler.executor.values import to_bits, to_dtype
from tritonkit.compiler.ir.nodes import Op


def _vectorize(function: Function) -> Function:
    """Return a function that applies the scalar Python `function` to each element."""
    return lambda *operands: np.asarray(np.frompyfunc(function, len(operands), 1)(*operands))[()]


def _vectorize_unsigned(function: Function) -> Function:
    """Like `_vectorize`, but `function` receives the bit width and then each operand as an unsigned integer."""

    def apply(*operands: Any) -> Any:
        results = _vectorize(functools.partial(function, 8 * operands[0].itemsize))(*map(to_bits, operands))
        return np.array(results, np.uint64)[()]

    return apply


def _compute_norm(*components: Any) -> Any:
    return functools.reduce(np.hypot, components)


def _round_half_away(x: Any) -> Any:
    return np.trunc(x) + np.copysign(np.abs(x - np.trunc(x)) >= 0.5, x)


def _compute_remainder(a: Any, b: Any) -> Any:
    """Return `a - b * rint(a / b)`. `fmod` first removes an even multiple of `b`, which it does exactly."""
    reduced = np.fmod(a, 2 * b.astype(np.float64))
    return np.where(np.isinf(b), reduced, reduced - b * np.rint(reduced / b))


def _compute_sinpi(x: Any) -> Any:
    """Reduce `x` to [-0.5, 0.5] before multiplying by pi, so that the result is 0 at every integer."""
    reduced = _compute_remainder(x, np.float64(2))
    return np.sin(np.pi * np.where(np.abs(reduced) > 0.5, np.sign(reduced) - reduced, reduced))


def _compute_gamma(x: Any) -> Any:
    return torch.lgamma(x).exp() * torch.where((x < 0) & (x.floor() % 2 == 1), -1, 1)


@functools.cache
def _load_bessel_function(name: str) -> Function:
    return ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int, ctypes.c_double)((name, ctypes.CDLL("libm.so.6")))


def _compute_bessel(name: str, order: int, x: float) -> float:
    """Call the C library's `jn` or `yn`. Libdevice returns NaN for a negative `order`."""
    return _load_bessel_function(name)(int(order), float(x)) if order >= 0 else math.nan


def _compute_exponent(x: Any) -> Any:
    return np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, np.log2(np.abs(x)))


def _permute_bytes(_: int, low: int, high: int, selector: int) -> int:
    return sum(((high << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i for i in range(4))


_FUNCTIONS: dict[str, Function] = {
    **{
        name: getattr(np, name)
        for name in "abs cbrt ceil copysign cos cosh exp exp2 expm1 fabs floor fmod hypot isinf isnan ldexp log log10 "
        "log1p log2 nextafter rint signbit sin sinh sqrt tan trunc".split()
    },
    "tanh": compute_tanh,
    **{f"a{name}": getattr(np, f"arc{name}") for name in "cos cosh sin sinh tan tan2 tanh".split()},
    **{name: wrap_float64(getattr(torch.special, name)) for name in "erf erfc erfcx erfinv".split()},
    **{name: wrap_float64(getattr(torch.special, f"bessel_{name}")) for name in "j0 j1 y0 y1".split()},
    **{name: _vectorize(functools.partial(_compute_bessel, name)) for name in ("jn", "yn")},
    **dict.fromkeys(["cyl_bessel_i0", "i0"], wrap_float64(torch.special.i0)),
    **dict.fromkeys(["cyl_bessel_i1", "i1"], wrap_float64(torch.special.i1)),
    "rcp64h": lambda x: (to_bits(1 / (to_bits(x) >> 32 << 32).view(np.float64)) >> 32 << 32).view(np.float64),
    "erfcinv": wrap_float64(lambda x: -torch.special.ndtri(x / 2) / math.sqrt(2)),
    "normcdf": wrap_float64(torch.special.ndtr),
    "normcdfinv": wrap_float64(torch.special.ndtri),
    "lgamma": wrap_float64(torch.lgamma),
    "tgamma": wrap_float64(_compute_gamma),
    "cospi": lambda x: _compute_sinpi(0.5 - np.abs(_compute_remainder(x, np.float64(2)))),
    "sinpi": _compute_sinpi,
    "exp10": lambda x: 10**x,
    "pow": np.power,
    **dict.fromkeys(["powi", "pown"], np.power),
    "scalbn": np.ldexp,
    "logb": _compute_exponent,
    "ilogb": lambda x: convert_saturating(_compute_exponent(x), np.dtype(np.int32)),
    "fdim": lambda a, b: np.maximum(a - b, 0),
    "fdivide": operator.truediv,
    "fma": fused_multiply_add,
    "remainder": _compute_remainder,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "finite": np.isfinite,
    "isfinite": np.isfinite,
    "nearbyint": np.rint,
    "llrint": np.rint,
    "round": _round_half_away,
    "llround": _round_half_away,
    **dict.fromkeys(["norm3d", "norm4d"], _compute_norm),
    **dict.fromkeys(["rhypot", "rnorm3d", "rnorm4d"], lambda *components: 1 / _compute_norm(*components)),
    **dict.fromkeys(["llabs", "iabs"], np.abs),
    **dict.fromkeys(["popc", "popcount"], _vectorize_unsigned(lambda _, x: x.bit_count())),
    "clz": _vectorize_unsigned(lambda width, x: width - x.bit_length()),
    "ffs": _vectorize_unsigned(lambda _, x: (x & -x).bit_length()),
    "brev": _vectorize_unsigned(lambda width, x: int(f"{x:0{width}b}"[::-1], 2)),
    "byte_perm": _vectorize_unsigned(_permute_bytes),
    **dict.fromkeys(["mulhi", "mul64hi"], multiply_high),
    **dict.fromkeys(["umulhi", "umul64hi"], wrap_unsigned(multiply_high)),
    "mul24": lambda a, b: (a << 8 >> 8) * (b << 8 >> 8),
    "umul24": lambda a, b: (a & 0xFFFFFF) * (b & 0xFFFFFF),
    "hadd": lambda a, b: (a.astype(np.int64) + b) >> 1,
    "rhadd": lambda a, b: (a.astype(np.int64) + b + 1) >> 1,
    "uhadd": lambda a, b: (to_bits(a).astype(np.int64) + to_bits(b)) >> 1,
    "urhadd": lambda a, b: (to_bits(a).astype(np.int64) + to_bits(b) + 1) >> 1,
    "sad": lambda a, b, c: np.abs(a.astype(np.int64) - b) + c,
    "usad": lambda a, b, c: np.abs(to_bits(a).astype(np.int64) - to_bits(b)) + c,
    "double2hiint": lambda x: to_bits(x) >> 32,
    "double2loint": to_bits,
    "hiloint2double": lambda high, low: (high.astype(np.int64) << 32 | to_bits(low)).view(np.float64),
}
_FUNCTIONS_WITH_ROUNDING: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": _FUNCTIONS["rsqrt"],
    **dict.fromkeys(["ma", "maf"], add_to_exact_product),
}
_INTEGER_ROUNDING: dict[str, Function] = {"n": np.rint, "z": np.trunc, "d": np.floor, "u": np.ceil}


def _round_to_dtype(exact: Any, mode: str, dtype: np.dtype[Any]) -> Any:
    """Round `exact` to `dtype`. `mode` is "n" (nearest), "z" (toward zero), "d" (down) or "u" (up)."""
    if mode == "z":
        return round_toward_zero(exact, dtype)
    nearest = exact.astype(dtype)
    if mode == "n":
        return nearest
    is_wrong_direction, limit = (nearest > exact, -np.inf) if mode == "d" else (nearest < exact, np.inf)
    return np.where(is_wrong_direction, np.nextafter(nearest, dtype.type(limit)), nearest)[()]


def _find_function_with_rounding(name: str, mode: str, dtype: np.dtype[Any]) -> Function | None:
    """Return a function such as `fadd_rz` or `float2int_rd`, which computes in extended precision and then rounds."""
    source, separator, target = name.partition("2")
    if separator and dtype.kind == "i":
        integer_dtype = np.dtype(f"u{dtype.itemsize}") if target.startswith("u") else dtype
        return lambda x: convert_saturating(_INTEGER_ROUNDING[mode](x), integer_dtype)
    if separator:
        return lambda x: _round_to_dtype(
            (to_bits(x) if source.startswith("u") else x).astype(np.longdouble), mode, dtype
        )
    if function := _FUNCTIONS_WITH_ROUNDING.get(name[1:]):
        return lambda *operands: _round_to_dtype(function(*(x.astype(np.longdouble) for x in operands)), mode, dtype)
    return None


def _find_function(name: str, dtype: np.dtype[Any]) -> Function | None:
    if "_as_" in name:
        return lambda x: x.view(dtype)
    if rounding := re.fullmatch(r"(\w+)_r([nzdu])", name):
        return _find_function_with_rounding(rounding[1], rounding[2], dtype)
    candidates = (name.removesuffix(suffix) for suffix in ("", "f", "d", "ll"))
    return next((_FUNCTIONS[candidate] for candidate in candidates if candidate in _FUNCTIONS), None)


@implements("tt.extern_elementwise")
def _build_extern_call(op: Op) -> Function:
    symbol, dtype = op.get_string("symbol"), to_dtype(op.result.type)
    if symbol.startswith("llvm.arithmetic.fence."):
        return identity
    match = re.fullmatch(r"__(?:nv|ocml|ockl|triton_hip)_(?:fast_)?(\w+?)(?:_[fu](?:16|32|64))?", symbol)
    function = match and _find_function(match[1], dtype)
    if not function:
        raise make_unsupported_error(f"the external function {symbol}")
    return lambda *operands: function(*operands).astype(dtype)[()]
