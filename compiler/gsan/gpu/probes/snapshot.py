"""The two probes of a `ValueTest`. See `gsan/snapshots.py` for the terms.

The *capture probe* tests a few elements of a thread. For a faulty one it writes a snapshot to the table, unless the
program has one already, and returns a nonzero *flag*. It has no loop, because Triton repeats it for every few elements.
The *commit probe* runs once per thread, and reports the snapshot of a nonzero flag.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tritonkit.compiler.gsan import snapshots
from tritonkit.compiler.gsan.checks.interface import ValueTest
from tritonkit.compiler.gsan.gpu import report_buffer
from tritonkit.compiler.gsan.gpu.probes.common import NO_UNROLL, Probe, assemble_probe, emit_program_index, emit_report
from tritonkit.compiler.gsan.gpu.probes.outlining import format_site_constant
from tritonkit.compiler.gsan.shadow.cells import GOLDEN_RATIO
from tritonkit.compiler.gsan.snapshots import (
    FLOAT_FORMATS,
    OWN_TEST,
    RANKS_PER_CAUSE,
    Cause,
    FloatFormat,
    NanPolicy,
    Tracing,
)
from tritonkit.compiler.gsan.violations import ViolationKind
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.types import I32, I64, get_integer_type

MAX_CAPTURED_ELEMENTS = 16
_FLAG_CAUSE_SHIFT = 16  # A flag is `(len(Cause) - cause) << 16`, plus the mask of the non-finite operands.
# The fields of a slot, after its key. The key is copied to `_READY_OFFSET` when the other fields are complete.
_LINKS_OFFSET, _DATA_OFFSET, _READY_OFFSET = 8, 16, 48
_MAX_READY_POLLS = 1024
_PACKED_TYPES = {FLOAT_FORMATS["f16"]: "f16x2", FLOAT_FORMATS["bf16"]: "bf16x2"}


class _Input(NamedTuple):
    """One tensor operand of the capture probe."""

    value: Value  # As integers.
    registers: list[str]  # Triton packs elements of fewer than 32 bits into one register.
    float_format: FloatFormat | None
    sign_bit: int  # Of the element or, for 64 bits, of its high word.

    @property
    def bits(self) -> int:
        return self.value.type.element.bits

    def get_register(self, element_index: int) -> str:
        return self.registers[element_index // max(32 // self.bits, 1)]


def emit_addresses(builder: Builder, pointer: Value, vector_size: int, itemsize: int) -> Value:
    """Return the addresses of `pointer`, reading only the first of each `vector_size` adjacent elements."""
    addresses, constraints = builder.cast("tt.ptr_to_int", pointer, I64), ["=l"] * vector_size + ["l"] * vector_size
    additions = (f"add.u64 ${index}, ${vector_size}, {index * itemsize};" for index in range(vector_size))
    ptx = assemble_probe("snapshot: addresses", additions)
    return builder.inline_asm(ptx, ",".join(constraints), [addresses], addresses.type, vector_size)


def _emit_inputs(builder: Builder, test: ValueTest, element_count: int) -> list[_Input]:
    """Return the inputs for the tested value, each operand and the mask, if there is one."""
    inputs, first_register = [], element_count
    for value in (test.tested, *test.operands, *filter(None, [test.mask])):
        element = value.type.element
        cast = "tt.ptr_to_int" if value.type.has_pointers else "tt.bitcast"
        integers = builder.cast(cast, value, get_integer_type(element.bits))
        if element.bits == 1 or element.bits * element_count < 32:
            integers = builder.cast("arith.extui", integers, I32)
        register_count = element_count * min(integers.type.element.bits, 32) // 32
        registers = [f"${first_register + index}" for index in range(register_count)]
        first_register += register_count
        sign_bit = 1 << min(element.bits, 32) - 1
        inputs.append(
            _Input(builder.splat_like(integers, test.tested), registers, FLOAT_FORMATS.get(element.text), sign_bit)
        )
    return inputs


def _emit_fast_test(tested: _Input) -> Iterator[str]:
    """Set `p` if an element may be faulty, with about one instruction for each register."""
    first, *others = tested.registers
    if not tested.float_format:
        yield from (f"mov.b32 u, {first};", *(f"or.b32 u, u, {register};" for register in others))
        yield "setp.ne.u32 p, u, 0;"
    elif tested.sign_bit == 1 << 31:  # The sum is non-finite if an element is. `.rn` prevents FMA contraction.
        total, bits = ("s", 64) if tested.bits == 64 else ("u", 32)
        yield f"mov.b{bits} {total}, {first};"
        yield from (f"add.rn.f{bits} {total}, {total}, {register};" for register in others)
        yield "mov.b64 {w, u}, s;" * (bits == 64)
        yield f"and.b32 u, u, 0x7FFFFFFF; setp.ge.u32 p, u, {tested.float_format.min_nonfinite};"
    elif packed_type := _PACKED_TYPES.get(tested.float_format):  # Zero times a non-finite element is NaN.
        yield "mov.b32 u, 0; mov.b32 w, 0;"
        yield from (f"fma.rn.{packed_type} u, {register}, w, u;" for register in tested.registers)
        yield "setp.ne.u32 p, u, 0;"
    else:  # The addition carries into the sign bit of each non-finite element.
        ones, sign_bit = ((1 << 32) - 1) // ((1 << tested.bits) - 1), tested.sign_bit
        addend = (sign_bit - tested.float_format.min_nonfinite) * ones
        yield "mov.b32 u, 0;"
        for register in tested.registers:
            yield f"and.b32 w, {register}, {(sign_bit - 1) * ones}; add.u32 w, w, {addend}; or.b32 u, u, w;"
        yield f"and.b32 u, u, {sign_bit * ones}; setp.ne.u32 p, u, 0;"


def _emit_selection(
    tested: _Input, operands: Sequence[_Input], mask: _Input | None, element_count: int
) -> Iterator[str]:
    """Select the active element of the greatest magnitude, so that a NaN precedes an infinity.

    Set `magnitude` to its bits without the sign, the `word` registers to its operands, and `nonfinite` and
    `nan_operands` to masks of those operands.
    """
    is_packed = any(operand.bits < 32 for operand in operands)
    selected = [f"{'wide' if operand.bits == 64 else 'narrow'}{n}" for n, operand in enumerate(operands)]
    yield "mov.b32 magnitude, 0; mov.b32 index, 0;"
    for index in range(element_count):
        register = tested.get_register(index)
        if tested.bits == 64:
            yield f"mov.b64 {{w, u}}, {register}; and.b32 u, u, 0x7FFFFFFF;"
        elif tested.float_format:
            yield f"bfe.u32 u, {register}, {index * tested.bits % 32}, {tested.sign_bit.bit_length() - 1};"
        else:
            yield f"mov.b32 u, {register};"
        yield "setp.gt.u32 p, u, magnitude;"
        yield f"setp.ne.and.u32 p, {mask.get_register(index)}, 0, p;" if mask else ""
        yield "@p mov.b32 magnitude, u;" + f" @p mov.b32 index, {index};" * is_packed
        for name, operand in zip(selected, operands, strict=True):
            yield f"{'@p ' * bool(index)}mov.b{max(operand.bits, 32)} {name}, {operand.get_register(index)};"
    words = (f"word{index}" for index in range(snapshots.MAX_WORDS))
    yield "mov.b32 nonfinite, 0; mov.b32 nan_operands, 0;"
    for n, (name, operand) in enumerate(zip(selected, operands, strict=True)):
        word = next(words)
        if operand.bits == 64:
            yield f"mov.b64 {{{word}, {(word := next(words))}}}, {name};"
        elif operand.bits == 32:
            yield f"mov.b32 {word}, {name};"
        else:
            yield f"mul.lo.u32 u, index, {operand.bits}; and.b32 u, u, 31; bfe.u32 {word}, {name}, u, {operand.bits};"
        if tested.float_format and operand.float_format:
            yield f"""
                and.b32 u, {word}, {operand.sign_bit - 1};
                setp.ge.u32 p, u, {operand.float_format.min_nan}; @p or.b32 nan_operands, nan_operands, {1 << n};
                setp.ge.u32 p, u, {operand.float_format.min_nonfinite}; @p or.b32 nonfinite, nonfinite, {1 << n};"""
    yield from (f"mov.b32 {word}, 0;" for word in words)


def _emit_classification(float_format: FloatFormat, tracing: Tracing) -> str:
    """Set `cause`, or branch to `DONE` if the element needs no snapshot. Reduce `nonfinite` to the NaNs, if any."""
    return f"""
        setp.lt.u32 p, magnitude, {float_format.min_nonfinite}; @p bra DONE;
        setp.ge.u32 q, magnitude, {float_format.min_nan}; {"@q bra DONE;" * (tracing.nan_policy is NanPolicy.IGNORE)}
        and.b32 u, nonfinite, {tracing.recorded_operands}; setp.ne.u32 p, u, 0;
        selp.b32 cause, {Cause.PROPAGATED:d}, {Cause.LINKED:d}, p; @q mov.b32 cause, {Cause.NAN_FROM_INFINITY:d};
        setp.ne.and.u32 p, nan_operands, 0, q;
        @p mov.b32 cause, {Cause.NAN_FROM_NAN:d}; @p mov.b32 nonfinite, nan_operands;
        setp.eq.u32 p, nonfinite, 0; @p selp.b32 cause, {Cause.COMPUTED:d}, {Cause.COMPUTED_INFINITY:d}, q;
        and.b32 u, nonfinite, {tracing.linked_operands};
        setp.eq.u32 p, u, 0; setp.eq.and.u32 p, cause, {Cause.LINKED:d}, p; @p bra DONE;"""


def _emit_links(tracing: Tracing, operand_mask: str) -> Iterator[str]:
    """Set `s` to the links of the operands in the register `operand_mask`."""
    yield "mov.b64 s, 0;"
    for n, tests in enumerate(tracing.upstream_tests):
        yield f"and.b32 u, {operand_mask}, {1 << n}; setp.ne.u32 p, u, 0; @p or.b64 s, s, {tests};" * bool(tests)


def _emit_program_key(probe: Probe) -> str:
    """Set `step` to a hash of the launch, its replay and the program, so that the table never needs clearing."""
    return f"""
        {emit_program_index(probe)} {probe.emit_parameter_load("step", "launch")} mov.u64 t, %gridid;
        mad.lo.u64 step, step, {GOLDEN_RATIO}, t;
        {probe.emit_parameter_load("t", "counts")} ld.volatile.global.u64 t, [t + {report_buffer.REPLAY_OFFSET}];
        mad.lo.u64 step, step, {GOLDEN_RATIO}, t; cvt.u64.u32 t, program; mad.lo.u64 step, step, {GOLDEN_RATIO}, t;
        mul.lo.u64 step, step, {GOLDEN_RATIO};"""


def _emit_slot_address(probe: Probe, site_index: str, cause: str) -> str:
    """Set `key` and `pointer` to the key and the address of the program's slot for a test and a cause."""
    return f"""
        mad.lo.u32 u, {site_index}, {len(Cause)}, {cause}; cvt.u64.u32 key, u; add.u64 key, key, step;
        mul.lo.u64 key, key, {GOLDEN_RATIO}; shr.u64 slot, key, {64 - snapshots.TABLE_SLOT_BITS};
        {probe.emit_parameter_load("pointer", "snapshots")}
        mad.lo.u64 pointer, slot, {snapshots.SLOT_BYTES}, pointer;"""


def emit_capture(probe: Probe, test: ValueTest) -> Value:
    """Insert the capture probe for `probe.element_count` elements at a time, and return its flags."""
    inputs = _emit_inputs(test.builder, test, probe.element_count)
    tested, operands, mask = inputs[0], inputs[1 : 1 + len(test.operands)], inputs[-1] if test.mask else None

    def generate_fragments() -> Iterator[str]:
        count = snapshots.MAX_WORDS
        yield f".reg .b32 flag, magnitude, index, nonfinite, nan_operands, cause, word<{count}>, narrow<{count}>;"
        yield f".reg .b64 wide<{count}>; mov.b32 flag, 0;"
        yield from _emit_fast_test(tested)
        yield "@!p bra DONE;"
        yield from _emit_selection(tested, operands, mask, probe.element_count)
        if tested.float_format:
            yield _emit_classification(tested.float_format, test.tracing)
        else:
            yield f"setp.eq.u32 p, magnitude, 0; @p bra DONE; mov.b32 cause, {Cause.COMPUTED:d};"
        yield _emit_program_key(probe) + _emit_slot_address(probe, str(probe.site_index), "cause")
        yield f"""
            ld.volatile.global.u64 t, [pointer]; setp.eq.u64 p, t, key; @p bra DONE;
            atom.relaxed.gpu.global.exch.b64 t, [pointer], key; setp.eq.u64 p, t, key; @p bra DONE;
            st.global.wt.v4.u32 [pointer + {_DATA_OFFSET}], {{word0, word1, word2, word3}};
            st.global.wt.v4.u32 [pointer + {_DATA_OFFSET + 16}], {{word4, word5, word6, word7}};"""
        if not test.tracing.is_reported:  # Other threads read this slot.
            yield f"setp.ge.u32 p, cause, {Cause.PROPAGATED:d}; selp.b32 w, -1, nonfinite, p;"
            yield from _emit_links(test.tracing, "w")
            yield f"st.global.wt.u64 [pointer + {_LINKS_OFFSET}], s; membar.gl;"
            yield f"st.global.wt.u64 [pointer + {_READY_OFFSET}], key;"
        yield f"""
            sub.u32 u, {len(Cause)}, cause; mad.lo.u32 flag, u, {1 << _FLAG_CAUSE_SHIFT}, nonfinite;
        DONE:"""
        yield " ".join(f"mov.b32 ${index}, flag;" for index in range(probe.element_count))

    constraints = ["=r"] * probe.element_count
    constraints += ["l" if each.bits == 64 else "r" for each in inputs for _ in each.registers]
    return test.builder.inline_asm(
        assemble_probe("snapshot: capture", generate_fragments()),
        ",".join(constraints),
        [each.value for each in inputs],
        test.tested.type.with_element(I32),
        probe.element_count,
    )


def _emit_upstream_search(probe: Probe, test: ValueTest) -> Iterator[str]:
    """Lower `rank` to that of each snapshot that the flagged operands link to.

    `causes` is the mask of the causes whose links are being followed, and `s` that of the linked tests. Another warp
    may still be writing a slot, so each is polled until it is ready.
    """
    nan_causes, infinity_causes = (
        sum(1 << cause for cause in causes) for causes in (snapshots.NAN_CAUSES, snapshots.INFINITY_CAUSES)
    )
    yield ".reg .b32 causes; .reg .b64 visited, infinity_links;"
    yield from _emit_links(test.tracing, "flag")
    yield f"""
        setp.eq.u32 p, cause, {Cause.NAN_FROM_NAN:d}; selp.b32 causes, {nan_causes}, {infinity_causes}, p;
        mov.b64 visited, 0; mov.b64 infinity_links, 0;
    NEXT_TEST: {NO_UNROLL}
        not.b64 t, visited; and.b64 count, s, t; setp.eq.u64 p, count, 0; @p bra NEXT_CAUSES;
        neg.s64 t, count; and.b64 t, t, count; or.b64 visited, visited, t; sub.u64 t, t, 1; popc.b64 index, t;
        mov.b32 snapshot_cause, 0; mov.b32 attempts, 0;
    SEARCH: {NO_UNROLL}
        shr.u32 u, causes, snapshot_cause; and.b32 u, u, 1; setp.eq.u32 p, u, 0; @p bra SKIP;
        add.u32 w, index, {probe.site_index - test.rule}; {_emit_slot_address(probe, "w", "snapshot_cause")}
        ld.volatile.global.u64 t, [pointer]; setp.ne.u64 p, t, key; @p bra SKIP;
        ld.volatile.global.u64 t, [pointer + {_READY_OFFSET}]; setp.ne.u64 p, t, key; add.u32 attempts, attempts, 1;
        setp.lt.and.u32 p, attempts, {_MAX_READY_POLLS}, p; @p bra SEARCH;
        mad.lo.u32 u, snapshot_cause, {RANKS_PER_CAUSE}, index; min.u32 rank, rank, u;
        ld.volatile.global.u64 t, [pointer + {_LINKS_OFFSET}];
        setp.eq.u32 p, snapshot_cause, {Cause.NAN_FROM_INFINITY:d};
        @p or.b64 infinity_links, infinity_links, t; @!p or.b64 s, s, t;
    SKIP:
        add.u32 snapshot_cause, snapshot_cause, 1; setp.lt.u32 p, snapshot_cause, {len(Cause)}; @p bra SEARCH;
        bra NEXT_TEST;
    NEXT_CAUSES:
        setp.ge.u32 p, rank, {Cause.NAN_FROM_NAN * RANKS_PER_CAUSE}; mov.b64 s, infinity_links;
        @p and.b64 s, visited, {test.tracing.opaque_inputs}; mov.b64 visited, 0;
        setp.eq.u32 p, causes, {nan_causes}; mov.b32 causes, {infinity_causes}; @p bra NEXT_TEST;"""


def emit_commit(probe: Probe, test: ValueTest, flags: Value) -> Op:
    """Insert the commit probe, and return it. The `flags` are equal within each of the probe's vectors.

    A harmless element releases its slot, because a later one may have an origin. The slot's key is read again after its
    data, because another program may have taken the slot.
    """

    def generate_fragments() -> Iterator[str]:
        yield ".reg .b32 flag, index, cause, snapshot_cause, rank; mov.u32 flag, 0;"
        yield from (f"max.u32 flag, flag, {probe.get_address_operand(n)};" for n in range(probe.vector_count))
        yield "setp.eq.u32 p, flag, 0; @p bra NEXT;"
        yield f"shr.u32 u, flag, {_FLAG_CAUSE_SHIFT}; sub.u32 cause, {len(Cause)}, u;" + _emit_program_key(probe)
        yield f"mad.lo.u32 rank, cause, {RANKS_PER_CAUSE}, {OWN_TEST};"
        if any(test.tracing.upstream_tests):
            yield from _emit_upstream_search(probe, test)
        yield f"""
            div.u32 snapshot_cause, rank, {RANKS_PER_CAUSE}; rem.u32 index, rank, {RANKS_PER_CAUSE};
            and.b32 u, flag, {format_site_constant(test.tracing.suspect_operands, 32)}; setp.eq.u32 q, u, 0;
            setp.eq.and.u32 q, rank, {Cause.PROPAGATED * RANKS_PER_CAUSE + OWN_TEST}, q;"""
        if test.tracing.nan_policy is NanPolicy.MAY_BE_CONSTANT:
            yield f"setp.eq.or.u32 q, snapshot_cause, {Cause.NAN_FROM_NAN:d}, q;"
        yield f"""
            add.u32 w, index, {format_site_constant(probe.site_index - test.rule, 32)};
            setp.eq.or.u32 p, index, {OWN_TEST}, q; @p mov.b32 w, {format_site_constant(probe.site_index, 32)};
            {_emit_slot_address(probe, "w", "snapshot_cause")}
            mov.b64 t, 0; @q st.global.wt.u64 [pointer], t; @q bra NEXT;
            ld.volatile.global.v2.u64 {{address, new_entry}}, [pointer + {_DATA_OFFSET}];
            ld.volatile.global.v2.u64 {{old_entry, interim_entry}}, [pointer + {_DATA_OFFSET + 16}];
            ld.volatile.global.u64 t, [pointer]; setp.ne.u64 p, t, key; @p bra NEXT;
            cvt.u64.u32 t, rank; shl.b64 secondary_entry, t, {snapshots.RANK.shift};"""
        yield f"mov.b32 violation, {ViolationKind.CONDITION:d}; mov.b64 count, 1;"
        yield from (emit_report(probe, key_entries=["secondary_entry"]), "NEXT:", probe.zero_results_ptx)

    constraints = ",".join(["=r"] * probe.element_count + ["r"] * probe.element_count)
    ptx = assemble_probe("snapshot: commit", generate_fragments())
    commit = test.builder.inline_asm(ptx, constraints, [flags], flags.type, probe.element_count).producer
    assert commit
    return commit
