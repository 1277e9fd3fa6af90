"""PTX's floating-point instructions and conversions. Each computes in extended precision, and then rounds once."""

import functools
import re
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from tritonkit.compiler.executor.ops.arithmetic import add_to_exact_product, convert_saturating
from tritonkit.compiler.executor.ptx.operations import DTYPES, Operation
from tritonkit.compiler.executor.values import Array, to_bits

_ROUNDING_MODES = frozenset({"rn", "rz", "rm", "rp"})
_RESULT_MODIFIERS = _ROUNDING_MODES | {"ftz", "sat", "relu", "satfinite"}
_INTEGER_ROUNDING: dict[str, np.ufunc] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_FLOAT_TYPES = ("f16", "bf16", "f32", "f64")
_PACKED_FORMATS: dict[str, tuple[Any, int]] = {  # The element's dtype, and its width in the register.
    "f32x2": (np.float32, 32),
    "f16x2": (np.float16, 16),
    "bf16x2": (ml_dtypes.bfloat16, 16),
    "e4m3x2": (ml_dtypes.float8_e4m3fn, 8),
    "e5m2x2": (ml_dtypes.float8_e5m2, 8),
    "e2m3x2": (ml_dtypes.float6_e2m3fn, 8),
    "e3m2x2": (ml_dtypes.float6_e3m2fn, 8),
    "ue8m0x2": (ml_dtypes.float8_e8m0fnu, 8),
    "e2m1x2": (ml_dtypes.float4_e2m1fn, 4),
}
_FUNCTIONS: dict[str, tuple[Callable[..., Array], int]] = {  # With the number of operands.
    "add": (np.add, 2),
    "sub": (np.subtract, 2),
    "mul": (np.multiply, 2),
    "div": (np.divide, 2),
    **dict.fromkeys(("fma", "mad"), (add_to_exact_product, 3)),
    "neg": (np.negative, 1),
    "abs": (np.abs, 1),
    "copysign": (lambda sign, magnitude: np.copysign(magnitude, sign), 2),
    "rcp": (np.reciprocal, 1),
    "sqrt": (np.sqrt, 1),
    "rsqrt": (lambda value: np.reciprocal(np.sqrt(value)), 1),
    "tanh": (np.tanh, 1),
    "ex2": (np.exp2, 1),
    "lg2": (np.log2, 1),
    "sin": (np.sin, 1),
    "cos": (np.cos, 1),
}
_CLASSES: dict[str, Callable[[Array], Array]] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda value: ~np.isnan(value),
    "notanumber": np.isnan,
    "normal": lambda value: np.isfinite(value) & (flush_subnormals(value) == value),  # PTX counts zero as normal.
    "subnormal": lambda value: np.isfinite(value) & (flush_subnormals(value) != value),
}


def flush_subnormals(value: Array) -> Array:
    return np.where(abs(value) < ml_dtypes.finfo(value.dtype).tiny, np.copysign(np.zeros_like(value), value), value)


def _widen(value: Array, modifiers: frozenset[str]) -> Array:
    if value.dtype.kind in "iu":
        return value.astype(np.longdouble)
    value = flush_subnormals(value) if "ftz" in modifiers else value
    return value.astype(np.longdouble if value.itemsize == 8 else np.float64)


def _round_result(exact: Array, dtype: np.dtype[Any], modifiers: frozenset[str]) -> Array:
    """Clamp and round `exact` to `dtype` as `modifiers` specify. The default is the nearest value."""
    if "sat" in modifiers:
        exact = np.fmin(np.fmax(exact, 0), 1)
    if "relu" in modifiers:
        exact = np.maximum(exact, 0)
    if "satfinite" in modifiers:
        exact = np.clip(exact, float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max))
    result = (exact if dtype.kind == "f" and dtype.itemsize > 1 else exact.astype(np.float64)).astype(dtype)
    if not modifiers.isdisjoint(("rz", "rm", "rp")):
        # The bits of a float count its magnitude, so the neighboring value is one integer step away.
        is_away = False if "rz" in modifiers else exact > 0 if "rp" in modifiers else exact < 0
        excess = np.abs(result.astype(np.float64)) - np.abs(exact)
        result = (to_bits(result) + ((excess < 0) & is_away) - ((excess > 0) & np.logical_not(is_away))).view(dtype)
    return flush_subnormals(result) if "ftz" in modifiers else result


def unpack_pair(word: Array, type_name: str) -> list[Array]:
    """Return the low and the high element of each `word` of the packed type `type_name`."""
    dtype, width = _PACKED_FORMATS[type_name]
    return [(word >> shift & (1 << width) - 1).astype(f"u{max(width // 8, 1)}").view(dtype) for shift in (0, width)]


def _pack_pair(low: Array, high: Array, type_name: str) -> Array:
    width, dtype = _PACKED_FORMATS[type_name][1], DTYPES[_get_register_type(type_name)]
    return to_bits(low).astype(dtype) | to_bits(high).astype(dtype) << width


def _get_register_type(type_name: str) -> str:
    return f"b{2 * _PACKED_FORMATS[type_name][1]}" if type_name in _PACKED_FORMATS else type_name


def _apply_to_elements(function: Callable[..., Array], source: str, target: str, operand_count: int) -> Operation:
    """Return the operation that applies `function` to each element, if `source` and `target` are packed types."""

    def apply_to_pairs(*words: Array) -> Array:
        low, high = map(function, *(unpack_pair(word, source) for word in words))
        return _pack_pair(low, high, target)

    is_packed = source in _PACKED_FORMATS
    return Operation(apply_to_pairs if is_packed else function, (_get_register_type(source),) * operand_count)


def _get_element_dtype(type_name: str) -> np.dtype[Any]:
    return np.dtype(_PACKED_FORMATS[type_name][0]) if type_name in _PACKED_FORMATS else DTYPES[type_name]


def _select_extremum(opcode: str, modifiers: frozenset[str], first: Array, second: Array) -> Array:
    """Compute `min` or `max`, for which -0.0 is less than +0.0."""
    ufunc = getattr(np, f"{opcode}imum" if "NaN" in modifiers else f"f{opcode}")
    signs = np.signbit(first), np.signbit(second)
    if "xorsign" in modifiers:
        return np.where(signs[0] ^ signs[1], -1, 1) * ufunc(abs(first), abs(second))
    is_negative = signs[0] | signs[1] if opcode == "min" else signs[0] & signs[1]
    return np.where((first == 0) & (second == 0), np.where(is_negative, -0.0, 0.0), ufunc(first, second))


def _round_to_tf32(value: Array, modifiers: frozenset[str]) -> Array:
    bits = to_bits(np.maximum(value, 0) if "relu" in modifiers else value)
    increment = 0x1000 if "rna" in modifiers else 0 if "rz" in modifiers else 0xFFF + (bits >> 13 & 1)
    result = np.where(np.isfinite(value), (bits + increment) >> 13 << 13, bits).view(np.float32)
    limit = np.uint32(0x7F7FE000).view(np.float32)
    return np.clip(result, -limit, limit) if "satfinite" in modifiers else result


def _build_stochastic_conversion(modifiers: frozenset[str], target: str) -> Operation:
    """Return `cvt.rs`, which rounds away from zero if adding random bits to the discarded ones gives a carry."""
    dtype = _get_element_dtype(target)
    limits = ml_dtypes.finfo(dtype)
    discarded_range = 1 << np.finfo(np.float32).nmant - limits.nmant

    def convert(value: Array, random_bits: Array) -> Array:
        exact = value.astype(np.float64)
        spacing = np.ldexp(1.0, np.maximum(np.frexp(exact)[1] - 1, limits.minexp) - limits.nmant)
        magnitude = np.floor(abs(exact) / spacing + random_bits % discarded_range / discarded_range) * spacing
        return _round_result(np.copysign(magnitude, exact), dtype, modifiers)

    return Operation(
        lambda high, low, bits: _pack_pair(convert(low, bits), convert(high, bits >> 16), target), ("f32", "f32", "b32")
    )


def _find_conversion(modifiers: frozenset[str], target: str, source: str) -> Operation | None:
    if modifiers - {"relu", "satfinite"} == {"rs"} and target in ("f16x2", "bf16x2") and source == "f32":
        return _build_stochastic_conversion(modifiers, target)
    if target == "tf32" and source == "f32":
        return Operation(functools.partial(_round_to_tf32, modifiers=modifiers), (source,))
    if not {target, source} <= {*DTYPES, *_PACKED_FORMATS} or not modifiers <= {*_RESULT_MODIFIERS, *_INTEGER_ROUNDING}:
        return None
    dtype, is_integer_source = _get_element_dtype(target), _get_element_dtype(source).kind in "iu"
    round_to_integer = next((_INTEGER_ROUNDING[name] for name in modifiers if name in _INTEGER_ROUNDING), np.asarray)

    def convert(value: Array) -> Array:
        if is_integer_source and dtype.kind in "iu":
            limits = np.iinfo(dtype)
            return (np.clip(value, limits.min, limits.max) if "sat" in modifiers else value).astype(dtype)
        exact = round_to_integer(_widen(value, modifiers if source == "f32" else frozenset()))
        if dtype.kind in "iu":
            return np.asarray(convert_saturating(exact, dtype))
        return _round_result(exact, dtype, modifiers if target == "f32" else modifiers - {"ftz"})

    if target in _PACKED_FORMATS and source == "f32":
        return Operation(lambda high, low: _pack_pair(convert(low), convert(high), target), (source, source))
    is_same_length = (target in _PACKED_FORMATS) == (source in _PACKED_FORMATS)
    return _apply_to_elements(convert, source, target, 1) if is_same_length else None


def find_float_operation(mnemonic: str) -> Operation | None:
    """Return the operation for `mnemonic` if it is a conversion or floating-point arithmetic, and is supported."""
    opcode, *names = mnemonic.split(".")
    if opcode == "cvt" and len(names) >= 2:
        return _find_conversion(frozenset(names[:-2]), *names[-2:])
    if not names or (type_name := names[-1]).removesuffix("x2") not in _FLOAT_TYPES or type_name == "f64x2":
        return None
    modifiers, dtype = frozenset(names[:-1]), _get_element_dtype(type_name)
    if match := re.fullmatch(rf"testp\.({'|'.join(_CLASSES)})\.f(32|64)", mnemonic):
        return Operation(_CLASSES[match[1]], (type_name,))
    if opcode in ("min", "max") and modifiers - {"ftz", "NaN"} in (set(), {"xorsign", "abs"}):
        function, operand_count = functools.partial(_select_extremum, opcode, modifiers), 2
    elif opcode in _FUNCTIONS and modifiers <= _RESULT_MODIFIERS | {"approx", "full"}:
        function, operand_count = _FUNCTIONS[opcode]  # type: ignore[assignment]
    else:
        return None

    def compute(*values: Array) -> Array:
        return _round_result(function(*(_widen(value, modifiers) for value in values)), dtype, modifiers)

    return _apply_to_elements(compute, type_name, type_name, operand_count)
