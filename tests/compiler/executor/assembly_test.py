"""Inline PTX on the executor, compared with Python integers. With a GPU, the same tests run on the hardware."""

import random

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.errors import KernelFailed, UnsupportedKernel
from tritonkit.compiler.executor.ptx.interpreter import Frame, Routine
from tritonkit.compiler.executor.ptx.parser import parse_code
from tritonkit.compiler.executor.ptx.registers import create_registers

ELEMENT_COUNT = 128


@triton.jit
def apply_assembly(x, out, TEXT: tl.constexpr, PACK: tl.constexpr = 1):
    indices = tl.arange(0, 128)
    operands = [tl.load(x + indices), tl.load(x + 128 + indices), tl.load(x + 256 + indices)]
    constraints: tl.constexpr = "=l,l,l,l" if x.dtype.element_ty == tl.int64 else "=r,r,r,r"
    tl.store(out + indices, tl.inline_asm_elementwise(TEXT, constraints, operands, x.dtype.element_ty, True, PACK))


def to_signed(value, width=32):
    return (value + (1 << width - 1)) % (1 << width) - (1 << width - 1)


def run_on_integers(backend, text, width=32):
    """Return rows of three unsigned operands and the result."""
    generator, edge_values = random.Random(text), [0, 1, 5, 31, 32, 33, 255, (1 << width - 1) - 1, 1 << width - 1, -1]
    values = [
        generator.choice([*edge_values, *(generator.getrandbits(width) for _ in range(5))])
        for _ in range(3 * ELEMENT_COUNT)
    ]
    x = backend.tensor([to_signed(value, width) for value in values], getattr(torch, f"int{width}"))
    out = torch.zeros_like(x[:ELEMENT_COUNT])
    with backend.check_clean():
        apply_assembly[(1,)](x, out, text)
    return [[value % (1 << width) for value in row] for row in torch.stack([*x.view(3, -1), out], 1).tolist()]


def permute_bytes(low, high, selectors):
    source = (low | high << 32).to_bytes(8, "little")
    nibbles = [selectors >> 4 * index & 15 for index in range(4)]
    return int.from_bytes(bytes((source[n & 7] >> 7) * 255 if n & 8 else source[n] for n in nibbles), "little")


def insert_field(field, base, start):
    mask = 0x7F << (start & 255)
    return base & ~mask | field << (start & 255) & mask


POPCOUNT_LOOP = """{
    .reg .pred %p; .reg .b32 rest, bit;
    mov.b32 rest, $1; mov.b32 $0, 0;
LOOP: setp.eq.u32 %p, rest, 0; @%p bra END;  // Lanes exit after different numbers of iterations.
    and.b32 bit, rest, 1; add.u32 $0, $0, bit; shr.u32 rest, rest, 1;
    bra LOOP;
END:
}"""

REFERENCES = {
    "mad.lo.u32 $0, $1, $2, $3;": lambda a, b, c: a * b + c,
    "mul.hi.s32 $0, $1, $2;": lambda a, b, c: to_signed(a) * to_signed(b) >> 32,
    "min.s32 $0, $1, $2;": lambda a, b, c: min(to_signed(a), to_signed(b)),
    "max.u32 $0, $1, $2;": lambda a, b, c: max(a, b),
    "div.s32 $0, $1, -7;": lambda a, b, c: int(to_signed(a) / -7),
    "rem.s32 $0, $1, 7;": lambda a, b, c: to_signed(a) - 7 * int(to_signed(a) / 7),
    "shl.b32 $0, $1, $2;": lambda a, b, c: a << min(b, 32),
    "shr.u32 $0, $1, $2;": lambda a, b, c: a >> min(b, 32),
    "shr.s32 $0, $1, $2;": lambda a, b, c: to_signed(a) >> min(b, 32),
    "bfe.u32 $0, $1, $2, 9;": lambda a, b, c: a >> (b & 255) & 511,
    "bfe.s32 $0, $1, $2, 9;": lambda a, b, c: to_signed(to_signed(a) >> (b & 255), 9),
    "bfi.b32 $0, $1, $2, $3, 7;": insert_field,
    "prmt.b32 $0, $1, $2, $3;": permute_bytes,
    "lop3.b32 $0, $1, $2, $3, 0xEA;": lambda a, b, c: a & b | c,
    "popc.b32 $0, $1;": lambda a, b, c: a.bit_count(),
    "cvt.s32.s8 $0, $1;": lambda a, b, c: to_signed(a, 8),
    "{ .reg .b16 lo, hi; mov.b32 {lo, hi}, $1; mov.b32 $0, {hi, lo}; }": lambda a, b, c: a >> 16 | a << 16,
    "{ .reg .pred p; setp.lt.s32 p, $1, $2; setp.ne.and.u32 p, $3, 0, !p; selp.b32 $0, 7, 9, p; }": (
        lambda a, b, c: 7 if c and to_signed(a) >= to_signed(b) else 9
    ),
    "add.sat.s32 $0, $1, $2;": lambda a, b, c: max(min(to_signed(a) + to_signed(b), 2**31 - 1), -(2**31)),
    "{ .reg .b32 t; add.cc.u32 t, $1, $2; addc.cc.u32 t, $3, -1; addc.u32 $0, t, 0; }": (
        lambda a, b, c: (total := c + 2**32 - 1 + (a + b >> 32)) + (total >> 32)
    ),
    "{ .reg .b32 t; sub.cc.u32 t, $1, $2; subc.cc.u32 t, $3, 0; subc.u32 $0, t, 0; }": (
        lambda a, b, c: (total := c - (a < b)) - (total < 0)
    ),
    "{ .reg .b32 t; mad.lo.cc.u32 t, $1, $2, $3; madc.hi.u32 $0, $1, $2, 0; }": lambda a, b, c: a * b + c >> 32,
    "clz.b32 $0, $1;": lambda a, b, c: 32 - a.bit_length(),
    "brev.b32 $0, $1;": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
    "bfind.s32 $0, $1;": lambda a, b, c: max(to_signed(a), ~to_signed(a)).bit_length() - 1,
    "shf.l.wrap.b32 $0, $1, $2, $3;": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
    "shf.r.clamp.b32 $0, $1, $2, $3;": lambda a, b, c: (b << 32 | a) >> min(c, 32),
    "bmsk.clamp.b32 $0, $1, $2;": lambda a, b, c: (1 << min(b, 32)) - 1 << min(a, 32),
    "szext.wrap.s32 $0, $1, 37;": lambda a, b, c: to_signed(a, 5),
    "sad.s32 $0, $1, $2, $3;": lambda a, b, c: abs(to_signed(a) - to_signed(b)) + c,
    "dp4a.s32.u32 $0, $1, $2, $3;": (
        lambda a, b, c: c + sum(to_signed(a >> shift, 8) * (b >> shift & 255) for shift in (0, 8, 16, 24))
    ),
    "max.s16x2 $0, $1, $2;": (
        lambda a, b, c: sum(max(to_signed(a >> n, 16), to_signed(b >> n, 16)) % 2**16 << n for n in (0, 16))
    ),
    "cvt.sat.u8.s32 $0, $1;": lambda a, b, c: max(min(to_signed(a), 255), 0),
    "set.lt.u32.s32 $0, $1, $2;": lambda a, b, c: -(to_signed(a) < to_signed(b)),
    "{ .reg .pred p, q; setp.lt.u32 p|q, $1, $2; selp.b32 $0, 1, 2, q; }": lambda a, b, c: 1 + (a < b),
    "{ .reg .b32 t; mov.b32 t, $1; { .reg .b32 t; mov.b32 t, $2; } mov.b32 $0, t; }": lambda a, b, c: a,
    "lop3.b32 ${0}, ${1}, $2, $3, (0xF0 & 0xCC) | 0xAA;": lambda a, b, c: a & b | c,
    "and.b32 $0, $1, ~((1 << 010) - 1U);": lambda a, b, c: a & ~255,
    "{ mov.b32 $0, $1; bra END${:uid}; mov.b32 $0, $2; END${:uid}: }": lambda a, b, c: a,
    "max.relu.s32 $0, $1, $2;": lambda a, b, c: max(to_signed(a), to_signed(b), 0),
    "cvt.pack.sat.s8.s32.b32 $0, $1, $2, $3;": (
        lambda a, b, c: c << 16 | sum(max(min(to_signed(x), 127), -128) % 256 << n for x, n in ((a, 8), (b, 0)))
    ),
    POPCOUNT_LOOP: lambda a, b, c: a.bit_count(),
}


@pytest.mark.parametrize("text", REFERENCES, ids=lambda text: " ".join(text.split())[:40])
def test_32_bit_instructions(backend, text):
    rows = run_on_integers(backend, text)
    assert [row[3] for row in rows] == [REFERENCES[text](*row[:3]) % 2**32 for row in rows]


def test_64_bit_products(backend):
    text = "{ .reg .b64 t; .reg .b32 u; mul.hi.u64 t, $1, $2; cvt.u32.u64 u, $3; mad.wide.s32 $0, u, -3, t; }"
    rows = run_on_integers(backend, text, 64)
    assert [row[3] for row in rows] == [((a * b >> 64) - 3 * to_signed(c)) % 2**64 for a, b, c, _ in rows]


@pytest.mark.parametrize(
    ("dtype", "pack", "text", "reference"),
    [
        (torch.half, 2, "sub.f16x2 $0, $1, $3;", lambda x: x[0] - x[2]),
        (torch.uint8, 4, "xor.b32 $0, $2, $3;", lambda x: x[1] ^ x[2]),
        (torch.float32, 1, "mul.rn.f32 $0, $1, 0f40400000;", lambda x: x[0] * 3),
    ],
)
def test_packed_and_floating_point_operands(backend, dtype, pack, text, reference):
    x, out = backend.randint(0, 200, 3, ELEMENT_COUNT, dtype=dtype), backend.zeros(ELEMENT_COUNT, dtype=dtype)
    with backend.check_clean():
        apply_assembly[(1,)](x, out, text, pack, num_warps=1)
    assert torch.equal(out, reference(x))


ONE, HALF, NAN, INFINITY, NEGATIVE = 0x3F800000, 0x3F000000, 0x7FFFFFFF, 0x7F800000, 1 << 31


@pytest.mark.parametrize(
    ("mnemonic", "operands", "expected"),
    [
        ("fma.rn.f32", [ONE + 1, ONE + 1, NEGATIVE | ONE + 2], 0x28800000),  # 2**-46, which a separate multiply loses.
        ("add.rp.f32", [ONE, 0x30000000], ONE + 1),
        ("add.rm.f32", [NEGATIVE | ONE, NEGATIVE | 0x30000000], NEGATIVE | ONE + 1),
        ("sub.rz.f32", [ONE, 0x30000000], ONE - 1),
        ("add.sat.f32", [ONE, HALF], ONE),
        ("mul.ftz.f32", [0x00800000, HALF], 0),
        ("max.f32", [NAN, HALF], HALF),
        ("min.f32", [0, NEGATIVE], NEGATIVE),
        ("min.xorsign.abs.f32", [NEGATIVE | ONE, HALF], NEGATIVE | HALF),
        ("copysign.f32", [NEGATIVE, ONE], NEGATIVE | ONE),
        ("fma.rn.relu.f16x2", [0x40004000, 0xC0003C00, 0x3C003C00], 0x00004200),
        ("mul.bf16x2", [0x40004040, 0x40003F00], 0x40803FC0),
        ("set.neu.f32.f32", [NAN, NAN], ONE),
        ("set.gt.f16x2.f16x2", [0x40003C00, 0x3C004000], 0x3C000000),
        ("set.lt.u32.bf16x2", [0x40003F80, 0x3F804000], 0x0000FFFF),
        ("cvt.rni.s32.f32", [0x40200000], 2),
        ("cvt.rmi.s32.f32", [NEGATIVE | HALF], 0xFFFFFFFF),
        ("cvt.rzi.u32.f32", [INFINITY], 0xFFFFFFFF),
        ("cvt.rz.f32.u32", [0xFFFFFFFF], 0x4F7FFFFF),
        ("cvt.rpi.f32.f32", [HALF], ONE),
        ("cvt.rz.f16.f32", [0x47800000], 0x7BFF),
        ("cvt.rn.bf16x2.f32", [ONE, HALF], 0x3F803F00),
        ("cvt.rn.satfinite.e4m3x2.f32", [INFINITY, ONE], 0x7E38),
        ("cvt.rn.f16x2.e5m2x2", [0x3CC0], 0x3C00C000),
        ("cvt.rn.satfinite.e2m1x2.f32", [NEGATIVE | INFINITY, 0x40200000], 0xF4),
        ("cvt.rn.f16x2.e2m1x2", [0xF1], 0xC6003800),
        ("cvt.rp.satfinite.ue8m0x2.f32", [ONE + 1, ONE], 0x807F),
        ("cvt.rs.f16x2.f32", [ONE + 0x1000, ONE + 0x1000, 0x10000FFF], 0x3C013C00),
        ("cvt.rs.bf16x2.f32", [NEGATIVE | ONE + 1, INFINITY, 0xFFFFFFFF], 0xBF817F80),
        ("cvt.rna.tf32.f32", [ONE + 0x1000], ONE + 0x2000),
        ("cvt.rn.tf32.f32", [ONE + 0x1000], ONE),
    ],
)
def test_floating_point_bit_patterns(mnemonic, operands, expected):
    names, registers = [f"r{index}" for index in range(len(operands))], create_registers(1)
    registers.update({name: np.array([operand], np.uint64) for name, operand in zip(names, operands, strict=True)})
    with np.errstate(all="ignore"):
        Routine(parse_code(f"{mnemonic} d, {', '.join(names)};"), is_isolated=True).run(Frame(registers, 1))
    assert hex(registers["d"].item() % 2**32) == hex(expected)


@triton.jit
def convert_through_e4b15(x, out):
    indices = tl.arange(0, 512)
    tl.store(out + indices, tl.load(x + indices).to(tl.float8e4b15).to(tl.float16))


def test_fp8e4b15_keeps_three_mantissa_bits_and_saturates(backend):
    x = (backend.randint(-40, 40, 512) / 16).half()
    x = torch.where(x.abs() > 1, (x * 8).round() / 8, x)
    out = torch.zeros_like(x)
    with backend.check_clean("sm_80"):
        convert_through_e4b15[(1,)](x, out)
    assert torch.equal(out, x.clamp(-1.75, 1.75))


@triton.jit
def copy_with_assembly(x, out):
    indices = tl.program_id(0) * 64 + tl.arange(0, 64)
    text: tl.constexpr = (
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "
        "ld.global.nc.L2::cache_hint.f32 $0, [$1], policy; }"
    )
    value = tl.inline_asm_elementwise(text, "=f,l", [x + indices], tl.float32, True, 1)
    addresses = (out + indices).to(tl.int64)
    tl.inline_asm_elementwise("st.global.cs.f32 [$1], $2;", "=r,l,f", [addresses, value], tl.int32, False, 1)


def test_loads_and_stores_run_and_are_listed_as_unchecked(backend):
    x, out = backend.randn(ELEMENT_COUNT), backend.zeros(ELEMENT_COUNT)
    with backend.check() as report:
        copy_with_assembly[(2,)](x, out)
    assert torch.equal(out, x) and ["without a check" in item.reason for item in report.unchecked] == [True] * 2


def test_a_trap_stops_only_a_launch_that_executes_it(cpu):
    text = "{ .reg .pred p; setp.lt.s32 p, $1, 0; @p trap; mov.b32 $0, $1; }"
    x, out = cpu.zeros(3, ELEMENT_COUNT, dtype=torch.int32) + 1, cpu.zeros(ELEMENT_COUNT, dtype=torch.int32)
    with cpu.check_clean():
        apply_assembly[(1,)](x, out, text)
    assert torch.equal(out, x[0])
    with cpu.check() as report, pytest.raises(KernelFailed, match="executed trap"):
        apply_assembly[(1,)](-x, out, text)
    assert len(report.unchecked) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", "shfl"),
        ("mov.u32 $0, %laneid;", "%laneid"),
        ("{ .reg .pred p; AGAIN: setp.eq.u32 p, $1, 0; @p bra AGAIN; mov.b32 $0, 0; }", "loops over"),
    ],
)
def test_unsupported_assembly_is_rejected(cpu, text, message):
    with cpu.check() as report, pytest.raises(UnsupportedKernel, match=message):
        apply_assembly[(1,)](
            cpu.zeros(3, ELEMENT_COUNT, dtype=torch.int32), cpu.zeros(ELEMENT_COUNT, dtype=torch.int32), text
        )
    assert len(report.unchecked) == 1
