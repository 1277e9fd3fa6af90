"""The probe that reports a violation wherever a condition computed in the IR holds."""

from __future__ import annotations

from collections.abc import Iterator

from tritonkit.compiler.gsan.gpu.probes.common import (
    FLUSH_REPORT,
    Probe,
    assemble_probe,
    emit_replica_skip,
    emit_report_without_entries,
)
from tritonkit.compiler.gsan.violations import ViolationKind


def build_condition_probe(probe: Probe, *, may_trap: bool) -> str:
    """Return a probe that reports a violation if its mask operand is set.

    With `may_trap`, every replica waits until the report has reached the host.
    """

    def generate_fragments() -> Iterator[str]:
        yield f"setp.eq.u32 p, {probe.get_mask_operand(0)}, 0; @p bra DONE;" + emit_replica_skip(probe, "NEXT")
        yield f"mov.b64 address, {probe.get_address_operand(0)}; mov.b64 count, 1;"
        yield emit_report_without_entries(probe, ViolationKind.CONDITION)
        yield from ("NEXT:", FLUSH_REPORT * may_trap, "DONE:", probe.zero_results_ptx)

    return assemble_probe("condition: report", generate_fragments())
