"""Decodes 4-bit weights in registers. `weight_layout.py` defines the storage layout.

The decoding is elementwise. A 16-bit word holds four codes whose K indices are 8 apart, so a thread that loads words in
the layout of an MMA operand obtains the weights of its own fragment, and no data moves between threads.

A weight is the product of a *value*, which its code and zero point determine, and a *factor*, which its scale does.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritonkit.kernels.matmul.config import CODES_PER_WORD
from tritonkit.kernels.matmul.weight_layout import WORDS_PER_BLOCK

_CODES_PER_WORD, _WORDS_PER_BLOCK = gl.constexpr(CODES_PER_WORD), gl.constexpr(WORDS_PER_BLOCK)
_PAIR = 0x10001  # Repeats a 16-bit constant in both halves of a register.


@gluon.constexpr_function
def _build_fma(destination: str, source: str, multiplier: int, addend: str, is_bf16: bool) -> str:
    """Return PTX for `source * multiplier + addend` on pairs. sm_80 has no other arithmetic for bf16."""
    instruction = "fma.rn.bf16x2" if is_bf16 else "fma.rn.f16x2"
    return f"mov.b32 constant, {multiplier * _PAIR}; {instruction} {destination}, {source}, constant, {addend};"


@gluon.constexpr_function
def _build_int4_conversion(source: str, is_high_nibble: bool, is_bf16: bool) -> str:
    """Return PTX that sets `value` to the code minus the zero point `$6`, divided by 4 for bf16. Nothing is rounded.

    A code in the mantissa of `base`, a power of two, is added to it. In bf16 the high nibble would reach into the
    exponent, so it is read as a subnormal, whose encoding stays linear through the lowest exponent.
    """
    if is_bf16:
        base, multiplier = (0, 0x7F00) if is_high_nibble else (0x4200, 0x3F80)  # 0 and 2^127, or 32 and 1.
    else:
        base, multiplier = 0x5400 if is_high_nibble else 0x6400, 0x3C00  # 64 or 1024, and 1.
    return (
        f"mov.b32 addend, {(base | 0x8000) * _PAIR};"
        + _build_fma("addend", "$6", 0xBE80 if is_bf16 else 0xBC00, "addend", is_bf16)  # -1/4 or -1.
        + f"lop3.b32 value, {source}, {(0xF << 4 * is_high_nibble) * _PAIR}, {base * _PAIR}, 0xEA;"
        + _build_fma("value", "value", multiplier, "addend", is_bf16)
    )


@gluon.constexpr_function
def _build_mxfp4_conversion(source: str, is_high_nibble: bool) -> str:
    """Return PTX that sets `value` to an E2M1 code's value in bf16.

    The integer multiplication copies a code to bits 12 to 15 and 6 to 9. The mask keeps the sign of the first copy and
    the magnitude of the second, which is the bf16 encoding of the value times 2^-126.
    """
    return (
        f"and.b32 value, {source}, {(0xF << 4 * is_high_nibble) * _PAIR};"
        f"mul.lo.u32 value, value, {0x1040 >> 4 * is_high_nibble}; and.b32 value, value, {0x81C0 * _PAIR};"
    ) + _build_fma("value", "value", 0x7E80, "negative_zero", True)


@gluon.constexpr_function
def _build_decoding_ptx(format: str, is_bf16: bool, applies_factors: bool) -> str:
    """Return PTX that decodes the words `$4`, and with `applies_factors` multiplies the values by `$5`."""
    body = f"mov.b32 negative_zero, {0x8000 * _PAIR}; shr.b32 shifted, $4, 8;"
    fma = "fma.rn.bf16x2" if is_bf16 else "fma.rn.f16x2"
    for index in range(CODES_PER_WORD):
        nibble = "$4" if index < 2 else "shifted", index % 2 == 1
        body += _build_int4_conversion(*nibble, is_bf16) if format == "int4" else _build_mxfp4_conversion(*nibble)
        body += f"{fma} ${index}, value, $5, negative_zero;" if applies_factors else f"mov.b32 ${index}, value;"
    return f"{{ .reg .b32 shifted, value, addend, constant, negative_zero; {body} }}"


@gluon.constexpr_function
def _get_result_dtypes(dtype: gl.dtype) -> list[gl.dtype]:
    return [dtype] * CODES_PER_WORD


@gluon.jit
def decode_factors(scales: gl.tensor, FORMAT: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """Return the fp32 factor of each entry of `scales`, for activations of `dtype`."""
    if FORMAT == "mxfp4":  # The E8M0 exponent 0 is 2^-127, which is subnormal.
        factors = gl.maximum(scales.to(gl.int32) << 23, 1 << 22).to(gl.float32, bitcast=True)
    elif dtype == gl.bfloat16:
        factors = (scales << 16).to(gl.float32, bitcast=True) * 4
    else:
        factors = scales.to(gl.int16).to(dtype, bitcast=True).to(gl.float32)
    return factors


@gluon.jit
def decode_weights(
    words: gl.tensor, scales: gl.tensor, FORMAT: gl.constexpr, dtype: gl.constexpr, APPLIES_FACTORS: gl.constexpr = True
) -> gl.tensor:
    """Return the weights of `words`, a tile of lines by K / 4, or without `APPLIES_FACTORS` their values.

    `scales` has the scale entry of each word.
    """
    value_dtype: gl.constexpr = dtype if FORMAT == "int4" else gl.bfloat16
    zero_points = (scales.to(gl.int32) >> 16).to(gl.int16)
    codes = gl.inline_asm_elementwise(
        _build_decoding_ptx(FORMAT, value_dtype == gl.bfloat16, APPLIES_FACTORS),
        "=&r,=&r,=&r,=&r,r,r,r",
        [words, decode_factors(scales, FORMAT, dtype).to(value_dtype), zero_points],
        _get_result_dtypes(value_dtype),
        is_pure=True,
        pack=2,
    )
    line_count: gl.constexpr = words.shape[0]
    weights = gl.join(gl.join(codes[0], codes[2]), gl.join(codes[1], codes[3]))
    weights = weights.reshape(line_count, words.shape[1] // _WORDS_PER_BLOCK, _WORDS_PER_BLOCK, _CODES_PER_WORD)
    return weights.permute(0, 1, 3, 2).reshape(line_count, words.shape[1] * _CODES_PER_WORD).to(dtype)
