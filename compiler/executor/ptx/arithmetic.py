"""PTX instructions that compute one register from others. A mnemonic is supported only if all its modifiers are."""

import functools
import re
from collections.abc import Callable

import numpy as np

from tritonkit.compiler.executor.ptx.floating_point import find_float_operation, flush_subnormals, unpack_pair
from tritonkit.compiler.executor.ptx.operations import DTYPES, Operation
from tritonkit.compiler.executor.values import Array, to_bits

_INTEGER = r"(?P<type>[bus](?:8|16|32|64))"


def _multiply_wide(first: Array, second: Array) -> Array:
    wide_dtype = f"{first.dtype.kind}{2 * first.itemsize}"
    return first.astype(wide_dtype) * second.astype(wide_dtype)


def _multiply_high(first: Array, second: Array) -> Array:
    return (first.astype(object) * second.astype(object) >> 8 * first.itemsize).astype(first.dtype)


def _shift_right(value: Array, amount: Array) -> Array:
    """NumPy clamps `amount` as PTX does, provided that it fits in the dtype of `value`."""
    return value >> np.minimum(amount, 64).astype(value.dtype)


def _shift_left(value: Array, amount: Array) -> Array:
    return value << np.minimum(amount, 64).astype(value.dtype)


def _make_mask(reference: Array, length: Array) -> Array:
    return ~_shift_left(np.full_like(reference, 0) - 1, length & 0xFF)


def _extract_field(value: Array, start: Array, length: Array) -> Array:
    field, mask = _shift_right(value, start & 0xFF), _make_mask(value, length)
    is_negative = (value.dtype.kind == "i") & (mask != 0) & (_shift_right(field, (length & 0xFF) - 1) & 1 == 1)
    return np.where(is_negative, field | ~mask, field & mask)


def _insert_field(field: Array, base: Array, start: Array, length: Array) -> Array:
    mask = _shift_left(_make_mask(base, length), start & 0xFF)
    return base & ~mask | _shift_left(field, start & 0xFF) & mask


def _permute_bytes(low: Array, high: Array, selectors: Array) -> Array:
    source, result = low.astype(np.uint64) | high.astype(np.uint64) << 32, np.zeros_like(low)
    for index in range(4):
        selector = selectors >> 4 * index
        byte = (source >> 8 * (selector & 7)).astype(np.uint32) & 0xFF
        result |= np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * index
    return result


def _apply_truth_table(first: Array, second: Array, third: Array, table: Array) -> Array:
    result = np.zeros_like(first)
    for row in range(8):
        terms = (value if row >> bit & 1 else ~value for bit, value in enumerate((third, second, first)))
        result |= functools.reduce(np.bitwise_and, terms) * (table >> row & 1)
    return result


def _select_by_predicate(first: Array, second: Array, condition: Array) -> Array:
    return np.where(condition, first, second)


def _get_bit_length(value: Array) -> Array:
    bits = to_bits(value).copy()
    for shift in (1, 2, 4, 8, 16, 32):
        bits |= _shift_right(bits, np.asarray(shift))
    return np.bitwise_count(bits).astype(np.uint32)


def _find_top_bit(value: Array) -> Array:
    """Return the position of the highest bit that differs from the sign, or all ones if there is none."""
    return _get_bit_length(np.where(value < 0, ~value, value)) - 1


def _reverse_bits(value: Array) -> Array:
    return np.packbits(np.unpackbits(value.byteswap().view(np.uint8)), bitorder="little").view(value.dtype)


def _shift_funnel(is_left: bool, is_clamped: bool, low: Array, high: Array, amount: Array) -> Array:
    pair, amount = high.astype(np.uint64) << 32 | low, np.minimum(amount, 32) if is_clamped else amount & 31
    return (pair << amount >> 32 if is_left else pair >> amount).astype(np.uint32)


def _saturate(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda first, second: np.clip(function(first.astype(np.int64), second), -(2**31), 2**31 - 1).astype(np.int32)


def _pack_saturated(is_signed: bool, width: int, high: Array, low: Array, rest: Array | int = 0) -> Array:
    """Compute `cvt.pack.sat`, which shifts two clamped fields of `width` bits into the low end of `rest`."""
    minimum, mask = -(1 << width - 1) * is_signed, (1 << width) - 1
    high, low = (to_bits(np.clip(value, minimum, minimum + mask)) & mask for value in (high, low))
    return (rest << width | high) << width | low


def _split_word(word: Array, part_count: int) -> Array:
    """Return the `part_count` parts of each `word`, with the word's signedness."""
    return np.ascontiguousarray(word).view(f"{word.dtype.kind}{4 // part_count}").reshape(-1, part_count)


def _multiply_parts(selection: slice, first: Array, second: Array, addend: Array) -> Array:
    """Compute `dp4a` or `dp2a`. `selection` selects the bytes of `second`."""
    factors = _split_word(second, 4)[:, selection].astype(np.int64)
    total: Array = (_split_word(first, factors.shape[1]) * factors).sum(1) + addend
    return total.astype(np.uint32)


_PRODUCTS: dict[str, Callable[..., Array]] = {"lo": np.multiply, "hi": _multiply_high, "wide": _multiply_wide}
_LOGIC: dict[str, Callable[..., Array]] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_COMPARISONS: dict[str, Callable[..., Array]] = {
    "eq": np.equal,
    "ne": lambda first, second: (first < second) | (first > second),  # False for a NaN.
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
    "num": lambda first, second: (first == first) & (second == second),
    "nan": lambda first, second: (first != first) | (second != second),
}
_NEGATIONS = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt"}  # True for a NaN.
_TRUE_HALVES = {"f16x2": np.uint32(0x3C00), "bf16x2": np.uint32(0x3F80)}  # The bits of 1.0.
_DOT_PRODUCTS = {"dp4a": slice(4), "dp2a.lo": slice(2), "dp2a.hi": slice(2, 4)}

# Each rule is (mnemonic pattern, function, source types), where "T" is the type in the mnemonic.
_RULES: list[tuple[str, Callable[..., Array], str]] = [
    (rf"add\.{_INTEGER}", np.add, "T T"),
    (rf"sub\.{_INTEGER}", np.subtract, "T T"),
    (rf"min\.{_INTEGER}", np.minimum, "T T"),
    (rf"max\.{_INTEGER}", np.maximum, "T T"),
    (rf"div\.{_INTEGER}", lambda first, second: (first - np.fmod(first, second)) // second, "T T"),
    (rf"rem\.{_INTEGER}", np.fmod, "T T"),
    (rf"shl\.{_INTEGER}", _shift_left, "T u32"),
    (rf"shr\.{_INTEGER}", _shift_right, "T u32"),
    (rf"bfe\.{_INTEGER}", _extract_field, "T u32 u32"),
    (rf"bfi\.{_INTEGER}", _insert_field, "T T u32 u32"),
    (rf"popc\.{_INTEGER}", lambda value: np.bitwise_count(value).astype(np.uint32), "T"),
    (r"prmt\.(?P<type>b32)", _permute_bytes, "T T T"),
    (r"lop3\.(?P<type>b32)", _apply_truth_table, "T T T T"),
    *((rf"mul\.{half}\.{_INTEGER}", function, "T T") for half, function in _PRODUCTS.items()),
    *((rf"{name}\.(?P<type>b\d+|pred)", function, "T T") for name, function in _LOGIC.items()),
    (r"not\.(?P<type>b\d+|pred)", np.invert, "T"),
    (r"neg\.(?P<type>\w+)", np.negative, "T"),
    (r"abs\.(?P<type>\w+)", np.abs, "T"),
    (r"mov\.(?P<type>\w+)", np.asarray, "T"),
    (r"selp\.(?P<type>\w+)", _select_by_predicate, "T T pred"),
    (r"slct\.(?P<type>\w+)\.s32", lambda first, second, sign: np.where(sign >= 0, first, second), "T T s32"),
    (r"slct\.(?P<type>\w+)\.f32", lambda first, second, sign: np.where(sign >= 0, first, second), "T T f32"),
    (rf"cnot\.{_INTEGER}", lambda value: (value == 0).astype(value.dtype), "T"),
    (rf"clz\.{_INTEGER}", lambda value: 8 * value.itemsize - _get_bit_length(value), "T"),
    (rf"bfind\.{_INTEGER}", _find_top_bit, "T"),
    (rf"brev\.{_INTEGER}", _reverse_bits, "T"),
    (rf"sad\.{_INTEGER}", lambda *values: np.maximum(*values[:2]) - np.minimum(*values[:2]) + values[2], "T T T"),
    (r"add\.sat\.(?P<type>s32)", _saturate(np.add), "T T"),
    (r"sub\.sat\.(?P<type>s32)", _saturate(np.subtract), "T T"),
    (r"min\.relu\.(?P<type>s32|s16)", lambda first, second: np.minimum(first, second).clip(0), "T T"),
    (r"max\.relu\.(?P<type>s32|s16)", lambda first, second: np.maximum(first, second).clip(0), "T T"),
    *(
        (
            rf"cvt\.pack\.sat\.{kind}{width}\.(?P<type>s32)" + r"\.b32" * (width < 16),
            functools.partial(_pack_saturated, kind == "s", width),
            "T T" + " b32" * (width < 16),
        )
        for kind in "us"
        for width in (2, 4, 8, 16)
    ),
    (r"mul24\.lo\.(?P<type>[us]32)", lambda first, second: (first << 8 >> 8) * (second << 8 >> 8), "T T"),
    (r"szext\.clamp\.(?P<type>[us]32)", lambda value, n: _extract_field(value, n * 0, np.minimum(n, 32)), "T u32"),
    (r"szext\.wrap\.(?P<type>[us]32)", lambda value, n: _extract_field(value, n * 0, n & 31), "T u32"),
    (r"bmsk\.clamp\.(?P<type>b32)", lambda start, n: _shift_left(_make_mask(n, np.minimum(n, 32)), start), "T T"),
    (r"bmsk\.wrap\.(?P<type>b32)", lambda start, n: _make_mask(n, n & 31) << (start & 31), "T T"),
    *(
        (
            rf"shf\.{side}\.{mode}\.(?P<type>b32)",
            functools.partial(_shift_funnel, side == "l", mode == "clamp"),
            "T T T",
        )
        for side in "lr"
        for mode in ("clamp", "wrap")
    ),
    *(
        (rf"{name}\.(?P<type>[us]32)\.{second}", functools.partial(_multiply_parts, selection), f"T {second} u32")
        for name, selection in _DOT_PRODUCTS.items()
        for second in ("u32", "s32")
    ),
]
_COMPARISON = re.compile(
    rf"set(?P<is_predicate>p)?\.(?P<relation>{'|'.join([*_COMPARISONS, *_NEGATIONS])})"
    rf"(\.(?P<logic>{'|'.join(_LOGIC)}))?"
    r"(?P<ftz>\.ftz)?(?(is_predicate)|\.(?P<target>[usf]32|b?f16x2))\.(?P<type>[busf](16|32|64)|bf16|b?f16x2)"
)


def _find_plain_operation(mnemonic: str) -> Operation | None:
    for pattern, function, sources in _RULES:
        if (match := re.fullmatch(pattern, mnemonic)) and match["type"] in DTYPES:
            return Operation(function, tuple(sources.replace("T", match["type"]).split()))
    return None


def _build_comparison(match: re.Match[str]) -> Operation:
    """Return `set` or `setp`. The result of `setp` has a row for each predicate of a destination `p|q`."""
    type_name, relation, combine = match["type"], match["relation"], _LOGIC.get(match["logic"])
    is_packed = type_name.endswith("x2")

    def compare(first: Array, second: Array) -> Array:
        if match["ftz"]:
            first, second = flush_subnormals(first), flush_subnormals(second)
        return _COMPARISONS[_NEGATIONS.get(relation, relation)](first, second) ^ (relation in _NEGATIONS)

    def compute_predicates(first: Array, second: Array, *condition: Array) -> Array:
        if is_packed:
            rows = np.stack(list(map(compare, unpack_pair(first, type_name), unpack_pair(second, type_name))))
        else:
            rows = np.stack([result := compare(first, second), ~result])
        return combine(rows, *condition) if combine else rows

    sources = ("b32" if is_packed else type_name,) * 2 + ("pred",) * bool(combine)
    if match["is_predicate"]:
        return Operation(compute_predicates, sources)
    if is_packed:
        half = _TRUE_HALVES.get(match["target"], np.uint32(0xFFFF))
        return Operation(lambda *values: (half << np.array([0, 16], np.uint32)) @ compute_predicates(*values), sources)
    true_value = np.float32(1) if match["target"] == "f32" else np.int32(-1)
    return Operation(lambda *values: compute_predicates(*values)[0] * true_value, sources)


def _add_to_product(mnemonic: str, product: Operation) -> Operation:
    source = product.source_types[0]
    addend = f"{source[0]}{2 * int(source[1:])}" if ".wide." in mnemonic else source
    return Operation(lambda *values: product.function(*values[:2]) + values[2], (source, source, addend))


def _apply_to_halves(half: Operation) -> Operation:
    """Return the packed `x2` form of the 16-bit operation `half`."""
    dtype = DTYPES[half.source_types[0]]

    def apply(*words: Array) -> Array:
        return to_bits(half.function(*(np.ascontiguousarray(word).view(dtype) for word in words))).view(np.uint32)

    return Operation(apply, ("b32",) * len(half.source_types))


@functools.cache
def find_operation(mnemonic: str) -> Operation | None:
    """Return the operation for `mnemonic`, or None if it is unsupported."""
    if re.match(r"mad\.(lo|hi|wide)\.", mnemonic):
        return (product := find_operation("mul" + mnemonic[3:])) and _add_to_product(mnemonic, product)
    if match := _COMPARISON.fullmatch(mnemonic):
        return _build_comparison(match)
    if re.fullmatch(r"(add|min|max)(\.relu)?\.[us]16x2", mnemonic):
        return (half := find_operation(mnemonic.removesuffix("x2"))) and _apply_to_halves(half)
    return _find_plain_operation(mnemonic) or find_float_operation(mnemonic)
