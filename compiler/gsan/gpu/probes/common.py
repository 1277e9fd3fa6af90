"""PTX that all of GSan's probes share.

A probe is an inline assembly block that tests a few vectors of one thread, then loops over those that need a slow path.
The `emit_*` functions return PTX fragments, which communicate through the registers in `_REGISTERS`.

Probes read launch-specific values directly from the kernel's parameters. Those are in the constant bank, so they take
no registers, and warp-specialized partitions need not capture them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tritonkit.compiler.gsan.gpu import report_buffer
from tritonkit.compiler.gsan.gpu.probes.outlining import format_site_constant
from tritonkit.compiler.gsan.gpu.probes.program_index import READ_INDEX
from tritonkit.compiler.gsan.shadow import cells
from tritonkit.compiler.gsan.shadow.cells import GOLDEN_RATIO
from tritonkit.compiler.gsan.violations import ViolationKind

type ParameterNameGetter = Callable[[str, int], str]
"""Returns the PTX name of an appended kernel parameter, given the two parts of its `ParameterKey`."""

MAX_HASH_ATTEMPTS = 128  # Slots that a hash table lookup tries before it reports the table as full.
# The slots that a report tries, without a loop or a branch. If one of those depends on an atomic, ptxas assumes that
# the warp may stay diverged, and stops using uniform registers in the kernel's own loops. For the same reason,
# its stores are `.wt`, which compiles to the same instruction as `.volatile`.
_REPORT_ATTEMPTS = 6
FLUSH_REPORT = "membar.sys; nanosleep.u32 1000000;"  # Precedes a trap, which also stops the thread writing the record.
NO_UNROLL = '.pragma "nounroll";'  # ptxas would otherwise unroll each retry loop completely.
LOOP_FOOTER = "NEXT: setp.ne.u32 p, pending, 0; @p bra LOOP; DONE:"

# p, q, u, w, s, t, key, slot, step and pointer are scratch registers, which any fragment may overwrite.
_REGISTERS = """
.reg .pred p, q, any_pending, accessors_differ, operations_differ;
.reg .b32 pending, bit, program, violation, attempts, u, w;
.reg .b64 address, count, key, slot, step, pointer, s, t, new_entry, old_entry, interim_entry, secondary_entry;
"""


@dataclass(frozen=True)
class Probe:
    """The shape and operand list of one probe.

    The operands are, in order: `element_count` results, as many addresses, as many masks if `is_masked`,
    `stored_operand_count` words of the stored value, `element_count` copies of each of `clock_count` clocks,
    `element_count` order keys if `has_order_key`, and `element_count` tickets if `has_ticket`.
    """

    site_index: int
    vector_count: int
    vector_size: int  # In elements.
    itemsize: int
    is_masked: bool
    replica_bits: int  # A thread whose index has any of these bits set holds a replica of another thread's elements.
    is_clustered: bool
    get_parameter_name: ParameterNameGetter
    stored_operand_bytes: int = 0
    stored_operand_count: int = 0
    clock_count: int = 0
    has_order_key: bool = False
    has_ticket: bool = False

    @property
    def element_count(self) -> int:
        return self.vector_count * self.vector_size

    @property
    def vector_bytes(self) -> int:
        return self.vector_size * self.itemsize

    def get_address_operand(self, vector_index: int) -> str:
        return f"${self.element_count + vector_index * self.vector_size}"

    def get_mask_operand(self, vector_index: int) -> str:
        return f"${2 * self.element_count + vector_index * self.vector_size}"

    def get_clock_operand(self, clock_index: int = 0) -> str:
        return f"${self.element_count * (2 + self.is_masked + clock_index) + self.stored_operand_count}"

    def get_order_key_operand(self) -> str:
        return self.get_clock_operand(self.clock_count)

    def get_ticket_operand(self, vector_index: int = 0) -> str:
        first_operand = int(self.get_clock_operand(self.clock_count + self.has_order_key)[1:])
        return f"${first_operand + vector_index * self.vector_size}"

    def emit_parameter_load(self, register: str, name: str, owner_index: int = 0) -> str:
        return f"ld.param.u64 {register}, [{self.get_parameter_name(name, owner_index)}];"

    @property
    def constraints(self) -> str:
        stored = ["l" if self.stored_operand_bytes == 8 else "r"] * self.stored_operand_count
        masks, clocks = ["r"] * self.element_count * self.is_masked, ["l"] * self.element_count * self.clock_count
        tickets = ["l"] * self.element_count * (self.has_order_key + self.has_ticket)
        return ",".join(["=r"] * self.element_count + ["l"] * self.element_count + masks + stored + clocks + tickets)

    @property
    def zero_results_ptx(self) -> str:
        return " ".join(f"mov.b32 ${n}, 0;" for n in range(self.element_count))


def assemble_probe(title: str, fragments: Iterable[str]) -> str:
    """Join `fragments` into a PTX scope that starts with `title` as a comment and declares the shared registers."""
    lines = (line.strip() for fragment in (_REGISTERS, *fragments) for line in fragment.splitlines())
    return "\n".join([f"{{ // {title}", *filter(None, lines), "}"])


def emit_program_index(probe: Probe, *, per_cta: bool = False) -> str:
    """Set `program` to the linear index of the program, which may be a cluster, or of the CTA if `per_cta`."""
    return READ_INDEX.replace("ctaid", "clusterid") if probe.is_clustered and not per_cta else READ_INDEX


def emit_replica_skip(probe: Probe, label: str) -> str:
    """Branch to `label` in the threads that hold replicas."""
    branch = f"mov.u32 u, %tid.x; and.b32 u, u, {probe.replica_bits}; setp.ne.u32 p, u, 0; @p bra {label};"
    return branch if probe.replica_bits else ""


def emit_loop_header(predicates: Sequence[str], sources: dict[str, list[str]]) -> Iterator[str]:
    """Open a loop over the true `predicates`, which `LOOP_FOOTER` closes.

    The iteration for `predicates[n]` sets `bit` to `1 << n`, and each key of `sources` to the key's n-th source.
    """
    yield f"mov.pred any_pending, {predicates[0]};"
    yield from (f"or.pred any_pending, any_pending, {predicate};" for predicate in predicates[1:])
    yield "@!any_pending bra DONE; mov.b32 pending, 0;"
    yield from (f"@{predicate} or.b32 pending, pending, {1 << n};" for n, predicate in enumerate(predicates))
    yield f"LOOP: {NO_UNROLL} neg.s32 bit, pending; and.b32 bit, bit, pending; xor.b32 pending, pending, bit;"
    # A register that is only ever set under a predicate would be live from the kernel's start.
    yield from (f"mov.b64 {register}, {operands[0]};" for register, operands in sources.items())
    for n in range(1, len(predicates)):
        yield f"setp.eq.u32 p, bit, {1 << n};"
        yield from (f"@p mov.b64 {register}, {operands[n]};" for register, operands in sources.items())


def emit_flag_store(probe: Probe, flags_offset: int) -> str:
    """Set this launch's flag in the report buffer's flag array at `flags_offset`, and then the dirty flag."""
    return f"""
        {probe.emit_parameter_load("pointer", "records")} {probe.emit_parameter_load("t", "launch")}
        and.b64 t, t, 0xFFFFFFFF; add.u64 t, t, pointer;
        st.global.wt.u8 [t + {flags_offset}], 1; st.global.wt.u8 [pointer], 1;"""


def emit_report(probe: Probe, key_entries: Sequence[str] = ("old_entry", "interim_entry", "secondary_entry")) -> str:
    """Add `count` occurrences of `violation` to the report buffer, with `address` and the four `*_entry` registers.

    Violations are distinct if the `SITE` fields of their `key_entries` differ. The fragment may branch to `NEXT`. See
    gpu/report_buffer.py for the buffer's layout.
    """
    hash_sites = (
        f"and.b64 t, {entry}, {cells.SITE.mask}; mad.lo.u64 key, key, {GOLDEN_RATIO}, t;" for entry in key_entries
    )
    site_bits = format_site_constant(probe.site_index << report_buffer.KIND_BITS, 32)
    # `q` is set once `slot` has the key, and `p` if this thread stored it.
    attempt_insertion = f"""
        @!q mad.lo.u64 step, step, {GOLDEN_RATIO}, 1; shr.u64 slot, step, {64 - report_buffer.SLOT_BITS};
        {probe.emit_parameter_load("pointer", "counts")} mad.lo.u64 pointer, slot, 16, pointer;
        @!q atom.relaxed.gpu.global.cas.b64 t, [pointer], 0, key;
        setp.eq.u64 p, t, 0; setp.eq.or.u64 q, t, key, p;"""
    return f"""
        add.u32 violation, violation, {site_bits}; cvt.u64.u32 s, violation;
        {probe.emit_parameter_load("key", "launch")} and.b64 key, key, 0xFFFFFFFF00000000; or.b64 key, key, s;
        {" ".join(hash_sites)}
        setp.eq.u64 p, key, 0; @p mov.b64 key, 1; mov.b64 step, key;
        setp.ne.u32 q, 0, 0; mov.b64 t, 0; {attempt_insertion * _REPORT_ATTEMPTS}
        @q bra INSERTED;
        {emit_flag_store(probe, report_buffer.BUFFER_FULL_OFFSET)}
        bra NEXT;
    INSERTED:
        red.relaxed.gpu.global.add.u64 [pointer + 8], count;
        @!p bra NEXT;
        {probe.emit_parameter_load("pointer", "records")}
        mad.lo.u64 slot, slot, {8 * report_buffer.RECORD_WORDS}, pointer;
        {probe.emit_parameter_load("t", "launch")} and.b64 t, t, 0xFFFFFFFF;
        {probe.emit_parameter_load("key", "counts")} ld.volatile.global.u64 key, [key + {report_buffer.REPLAY_OFFSET}];
        shl.b64 key, key, 32; or.b64 t, t, key;
        st.global.wt.v2.u64 [slot + {report_buffer.RECORDS_OFFSET}], {{s, t}};
        {emit_program_index(probe)} cvt.u64.u32 t, program;
        st.global.wt.v2.u64 [slot + {report_buffer.RECORDS_OFFSET + 16}], {{t, address}};
        st.global.wt.v2.u64 [slot + {report_buffer.RECORDS_OFFSET + 32}], {{new_entry, old_entry}};
        st.global.wt.v2.u64 [slot + {report_buffer.RECORDS_OFFSET + 48}], {{interim_entry, secondary_entry}};
        st.global.wt.u8 [pointer], 1;"""


def emit_report_without_entries(probe: Probe, kind: ViolationKind | None) -> str:
    """Report a violation that involves no shadow entries. If `kind` is None, the `violation` register holds it."""
    set_kind = f"mov.b32 violation, {kind:d};" if kind else ""
    return f"""
        {set_kind} mov.b64 new_entry, 0; mov.b64 old_entry, 0; mov.b64 interim_entry, 0; mov.b64 secondary_entry, 0;
        {emit_report(probe)}"""
