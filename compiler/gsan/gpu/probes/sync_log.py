"""The probes that fill the sync log of a kernel whose programs synchronize.

The log is a header, a hash table that deduplicates records, and a dense array of the distinct records. A slot of the
table holds a key and the address of its record. See happens_before/release_acquire.py for the records' meaning.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tritonkit.compiler.analysis.memory_accesses import AccessKind
from tritonkit.compiler.gsan.gpu.probes.common import (
    LOOP_FOOTER,
    MAX_HASH_ATTEMPTS,
    NO_UNROLL,
    Probe,
    assemble_probe,
    emit_loop_header,
    emit_program_index,
    emit_replica_skip,
)
from tritonkit.compiler.gsan.gpu.probes.granules import (
    ShadowUpdate,
    ValueCheck,
    count_granules,
    emit_granules,
)
from tritonkit.compiler.gsan.gpu.probes.outlining import format_site_constant
from tritonkit.compiler.gsan.shadow.cells import GOLDEN_RATIO
from tritonkit.compiler.gsan.value_tags import SYNC_LOG_VALUE_WORD
from tritonkit.compiler.happens_before import release_acquire
from tritonkit.compiler.happens_before.release_acquire import ACCESSOR, ADDRESS, CLOCK, KEY, LINK, RecordKind

TICKET_COUNT, IS_REVISITED, IS_FULL, RECORD_COUNT, IS_INCONCLUSIVE = range(5)
"""Word indices in the header. `IS_REVISITED` is set once any granule has been accessed twice."""
HEADER_WORDS, SLOT_WORDS = 6, 2

_RECORD_BYTES = 8 * release_acquire.RECORD_WORDS
_SUM_MASK = -1 << release_acquire.VALUE_BITS
_REGISTERS = ".reg .b64 table, accessor;"
_VALUE_CHECK = ValueCheck(SYNC_LOG_VALUE_WORD, "values", "epoch", 1)


def _format_header_operand(word_index: int) -> str:
    """Return the memory operand for a header word. The header immediately precedes `table`."""
    return f"[table + {8 * (word_index - HEADER_WORDS)}]"


def _emit_accessor_id(probe: Probe, kind: int, distinct_thread_count: int, min_thread: int = 0) -> str:
    """Set `accessor` to a record's `ACCESSOR` word. Threads from `distinct_thread_count` on share one index."""
    site_bits = format_site_constant(probe.site_index << release_acquire.SITE_SHIFT | kind, 32)
    return f"""
        {emit_program_index(probe)} mov.u32 u, %tid.x; max.u32 u, u, {min_thread};
        min.u32 u, u, {distinct_thread_count};
        mad.lo.u32 u, u, {1 << release_acquire.THREAD_SHIFT}, {site_bits};
        mov.b64 accessor, {{u, program}};"""


def _emit_hash_mix(register: str, *terms: str) -> Iterator[str]:
    for term in (*terms, "0"):
        yield f"add.u64 {register}, {register}, {term}; mul.lo.u64 {register}, {register}, {GOLDEN_RATIO};"
        yield f"shr.u64 t, {register}, 29; xor.b64 {register}, {register}, t;"


def _emit_record_lookup(probe: Probe) -> str:
    """Find or insert the record of `key`, and set `q` if it is new. Branch to `NEXT` if the table is full.

    `pointer` is set to the record's address, which is valid only in the thread that inserted it.
    """
    return f"""
        mul.lo.u64 slot, key, {GOLDEN_RATIO}; shr.u64 slot, slot, 32; mov.u32 attempts, 0;
    FIND: {NO_UNROLL}
        {probe.emit_parameter_load("t", "last_slot")} and.b64 slot, slot, t;
        mad.lo.u64 pointer, slot, {8 * SLOT_WORDS}, table;
        ld.relaxed.gpu.global.u64 t, [pointer]; setp.eq.u64 q, t, 0;
        @q atom.relaxed.gpu.global.cas.b64 t, [pointer], 0, key;
        setp.eq.u64 q, t, 0; setp.eq.or.u64 p, t, key, q; @p bra FOUND;
        ld.relaxed.gpu.global.u64 t, {_format_header_operand(IS_FULL)}; setp.ne.u64 p, t, 0; @p bra NEXT;
        add.u64 slot, slot, 1; add.u32 attempts, attempts, 1; setp.lt.u32 p, attempts, {MAX_HASH_ATTEMPTS}; @p bra FIND;
        st.relaxed.gpu.global.u64 {_format_header_operand(IS_FULL)}, 1;
        bra NEXT;
    FOUND:
        @!q bra ALLOCATED;
        atom.relaxed.gpu.global.add.u64 slot, {_format_header_operand(RECORD_COUNT)}, 1;
        {probe.emit_parameter_load("t", "sync_records")} mad.lo.u64 t, slot, {_RECORD_BYTES}, t;
        st.global.u64 [pointer + 8], t; st.global.u64 [t + {8 * KEY}], key;
    ALLOCATED:
        ld.global.u64 pointer, [pointer + 8];"""


def _emit_record_stores(link: str, clock: str) -> str:
    sources = {LINK: link, ACCESSOR: "accessor", CLOCK: clock, ADDRESS: "address"}
    return " ".join(f"st.global.u64 [pointer + {8 * word_index}], {source};" for word_index, source in sources.items())


def _emit_base_entry(probe: Probe, update: ShadowUpdate, distinct_thread_count: int) -> Iterator[str]:
    """Set `accessor`, and `base_entry` to the hash that the access adds to a cell."""
    # A granule of several lanes has an element of a thread that is not distinguished.
    min_thread = (1 << len(update.granule_lanes)) - 1
    yield _emit_accessor_id(probe, update.access_kind, distinct_thread_count, min_thread) + "mov.b64 base_entry, 0;"
    yield from _emit_hash_mix("base_entry", "accessor", probe.get_clock_operand())
    yield f"and.b64 base_entry, base_entry, {_SUM_MASK};"


def _assemble_granule_probe(title: str, probe: Probe, update: ShadowUpdate, fragments: Iterable[str]) -> str:
    """Return a probe whose 64-bit results are the `result` of each granule, repeated. They are 0 by default."""
    count = count_granules(probe, update)
    prologue = [f".reg .b64 result<{count}>;", *(f"mov.b64 result{n}, 0;" for n in range(count))]
    results = (f"mov.b64 ${n}, result{n * count // probe.element_count};" for n in range(probe.element_count))
    fragments = *prologue, *emit_granules(probe, update), *fragments, "DONE:", *results
    return assemble_probe(f"access_record: {title}, {count} x {update.granule_bytes} bytes", fragments)


def build_granule_address_probe(probe: Probe, update: ShadowUpdate) -> str:
    """Return a probe that yields the address of each granule that this thread updates."""
    selections = (f"selp.b64 result{n}, address{n}, 0, active{n};" for n in range(count_granules(probe, update)))
    without_lookup = replace(update, shadow=update.shadow._replace(is_hashed=False))
    return _assemble_granule_probe("address", probe, without_lookup, selections)


def build_sum_update_probe(probe: Probe, update: ShadowUpdate, distinct_thread_count: int) -> str:
    """Return a probe that updates the hash sum in each granule's cell, and yields the cell's old value.

    For a store with a value hash, the bits below the sum are 1 if the value is unchanged, and otherwise 0.
    """
    granules = range(count_granules(probe, update))
    operation = "exch.b64" if update.access_kind is AccessKind.STORE else "add.u64"
    has_value_word = probe.stored_operand_bytes and _VALUE_CHECK.word.is_needed(update.granule_bytes)

    def generate_fragments() -> Iterator[str]:
        yield _REGISTERS + f".reg .b64 base_entry, new_entry<{len(granules)}>, old_word<{len(granules)}>;"
        yield from _emit_base_entry(probe, update, distinct_thread_count)
        for n in granules if has_value_word else ():  # All exchanges are in flight before the first result is needed.
            yield _VALUE_CHECK.emit_exchange(probe, update, n, f"active{n}", f"old_word{n}")
        for n in granules:
            yield f"mov.b64 new_entry{n}, base_entry;"
            if probe.stored_operand_bytes:
                yield _VALUE_CHECK.emit_entry(f"new_entry{n}", "base_entry", f"hash{n}")
            if has_value_word:
                yield _VALUE_CHECK.emit_collision_test(f"hash{n}", f"old_word{n}")
                yield f"@p mov.b64 new_entry{n}, base_entry;"
            yield f"@active{n} atom.relaxed.gpu.global.{operation} result{n}, [cell{n}], new_entry{n};"
        for n in granules if probe.stored_operand_bytes else ():
            yield f"xor.b64 t, result{n}, new_entry{n}; and.b64 t, t, {~_SUM_MASK}; setp.eq.u64 p, t, 0;"
            yield f"setp.ne.and.u64 p, new_entry{n}, base_entry, p; and.b64 result{n}, result{n}, {_SUM_MASK};"
            yield f"@p or.b64 result{n}, result{n}, 1;"

    return _assemble_granule_probe("update", probe, update, generate_fragments())


def build_access_record_probe(probe: Probe, update: ShadowUpdate, distinct_thread_count: int, *, has_hash: bool) -> str:
    """Return a probe that logs the results of the two probes above, which are its address and ticket operands.

    It has one vector for each granule. `has_hash` tells whether the update had a value hash.
    """
    granules, is_revisited = range(probe.vector_count), _format_header_operand(IS_REVISITED)
    addresses = [probe.get_address_operand(n) for n in granules]
    old_entries = [probe.get_ticket_operand(n) for n in granules]

    def generate_fragments() -> Iterator[str]:
        yield _REGISTERS + f".reg .b64 base_entry, sum<{len(granules)}>; .reg .pred active<{len(granules)}>;"
        yield emit_replica_skip(probe, "DONE")
        for n in granules:  # Granules with equal sums share a record.
            yield f"setp.ne.u64 active{n}, {addresses[n]}, 0; and.b64 s, {old_entries[n]}, {_SUM_MASK | has_hash};"
            yield f"selp.b64 sum{n}, s, 2, active{n};"
            yield f"setp.ne.and.u64 active{n}, sum{n}, sum{n - 1}, active{n};" * bool(n)
        yield from _emit_base_entry(probe, update, distinct_thread_count)
        sources = {"address": addresses, "old_entry": [f"sum{n}" for n in granules]}
        yield from emit_loop_header([f"active{n}" for n in granules], sources)
        yield probe.emit_parameter_load("table", "sync_table")
        yield f"add.u64 key, old_entry, base_entry; or.b64 key, key, 2; and.b64 old_entry, old_entry, {_SUM_MASK};"
        yield f"setp.eq.u64 p, old_entry, 0; @p bra LOG_ACCESS; ld.relaxed.gpu.global.u64 t, {is_revisited};"
        yield f"setp.eq.u64 p, t, 0; @p st.relaxed.gpu.global.u64 {is_revisited}, 1;"
        yield from ("LOG_ACCESS:", _emit_record_lookup(probe), "@!q bra NEXT;")
        yield from (_emit_record_stores("old_entry", probe.get_clock_operand()), LOOP_FOOTER, probe.zero_results_ptx)

    return assemble_probe(f"access_record: {len(granules)} x {update.granule_bytes} bytes", generate_fragments())


def build_ticket_probe(probe: Probe, kind: RecordKind) -> str:
    """Return a probe that takes a ticket before a release, or reads the count of tickets after an acquire.

    Its only operand is the mask.
    """
    ticket_count = _format_header_operand(TICKET_COUNT)
    access = f"ld.relaxed.gpu.global.u64 $0, {ticket_count}"
    if kind is RecordKind.RELEASE:
        access = f"atom.relaxed.gpu.global.add.u64 $0, {ticket_count}, 1"
    text = f"""
        mov.u32 u, %tid.x; and.b32 u, u, {probe.replica_bits}; setp.eq.u32 p, u, 0; setp.ne.and.u32 p, $1, 0, p;
        {probe.emit_parameter_load("table", "sync_table")} mov.b64 $0, 0; @p {access};"""
    return assemble_probe("sync_record: ticket", [_REGISTERS, text])


def build_sync_record_probe(probe: Probe, kind: RecordKind, distinct_thread_count: int, *, is_polled: bool) -> str:
    """Return a probe that logs a release or an acquire.

    Clock 0 is the op's. Clock 1 is that on entry to the enclosing spin loop, if `is_polled`. The key uses clock 1, so
    only the loop's first release and last acquire are kept. A release without a ticket operand takes a new ticket.
    """
    ticket_count = _format_header_operand(TICKET_COUNT)
    order_key = probe.get_order_key_operand() if probe.has_order_key else "0"
    hashed_keys = [order_key] * (probe.has_order_key and not is_polled)

    def generate_fragments() -> Iterator[str]:
        yield _REGISTERS
        yield emit_replica_skip(probe, "NEXT") + f"setp.eq.u32 p, {probe.get_mask_operand(0)}, 0; @p bra NEXT;"
        yield _emit_accessor_id(probe, kind, distinct_thread_count)
        yield f"mov.b64 address, {probe.get_address_operand(0)}; mov.b64 key, 0;"
        yield from _emit_hash_mix("key", "accessor", probe.get_clock_operand(1), "address", *hashed_keys)
        yield f"or.b64 key, key, 2; {probe.emit_parameter_load('table', 'sync_table')} {_emit_record_lookup(probe)}"
        if probe.has_ticket:
            yield "@!q bra NEXT;" * (kind is RecordKind.RELEASE) + f"mov.b64 s, {probe.get_ticket_operand()};"
        else:
            yield f"@!q bra NEXT; atom.relaxed.gpu.global.add.u64 s, {ticket_count}, 1;"
        yield f"st.global.u64 [pointer + {8 * KEY}], {order_key};"
        yield from (_emit_record_stores("s", probe.get_clock_operand()), "NEXT:", probe.zero_results_ptx)

    return assemble_probe(f"sync_record: {kind.name.lower()}", generate_fragments())
