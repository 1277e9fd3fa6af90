"""The probe that checks, before a read, for the poison pattern that fills `torch.empty` tensors. See gsan/poison.py."""

from __future__ import annotations

from collections.abc import Iterator

from tritonkit.compiler.gsan.gpu.probes.common import (
    Probe,
    assemble_probe,
    emit_replica_skip,
    emit_report_without_entries,
)
from tritonkit.compiler.gsan.poison import PATTERN, get_check_width
from tritonkit.compiler.gsan.violations import ViolationKind


def build_gate_load(parameter_name: str) -> str:
    """Return PTX that loads the gate whose address is in the parameter `parameter_name`."""
    return f"{{ // poison: gate\n.reg .b64 gate; ld.param.u64 gate, [{parameter_name}]; ld.global.u64 $0, [gate];\n}}"


def build_poison_probe(probe: Probe) -> str:
    word_bytes = get_check_width(probe.itemsize)
    pattern = PATTERN if word_bytes == 4 else PATTERN << 32 | PATTERN
    elements_per_word = max(min(word_bytes, probe.vector_bytes) // probe.itemsize, 1)

    words = [
        (vector_index, offset)
        for vector_index in range(probe.vector_count)
        for offset in range(0, probe.vector_bytes, max(word_bytes, probe.itemsize))
    ]

    def generate_fragments() -> Iterator[str]:
        yield f".reg .b{8 * word_bytes} word<{len(words)}>;" + emit_replica_skip(probe, "DONE")
        for n, (vector_index, offset) in enumerate(words):  # All loads are issued before one is waited for.
            first_mask = probe.element_count * 2 + vector_index * probe.vector_size + offset // probe.itemsize
            yield "mov.b32 u, 0;" + "".join(f" or.b32 u, u, ${first_mask + i};" for i in range(elements_per_word))
            yield f"add.u64 s, {probe.get_address_operand(vector_index)}, {offset}; and.b64 s, s, {-word_bytes};"
            yield f"setp.ne.u32 q, u, 0; mov.b{8 * word_bytes} word{n}, 0;"
            yield f"@q ld.relaxed.gpu.global.u{8 * word_bytes} word{n}, [s];"
        yield "mov.b64 count, 0; mov.b64 address, 0;"
        for n, (vector_index, offset) in reversed(list(enumerate(words))):
            yield f"setp.eq.u{8 * word_bytes} p, word{n}, {pattern}; @p add.u64 count, count, {elements_per_word};"
            yield f"@p add.u64 address, {probe.get_address_operand(vector_index)}, {offset};"
        yield "setp.eq.u64 p, count, 0; @p bra DONE;"
        yield emit_report_without_entries(probe, ViolationKind.UNINITIALIZED_READ)
        yield from ("NEXT: DONE:", probe.zero_results_ptx)

    return assemble_probe(f"poison: {probe.vector_count} x {probe.vector_bytes} bytes", generate_fragments())
