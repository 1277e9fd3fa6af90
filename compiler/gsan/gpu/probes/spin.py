"""The probes that abort a spin-wait once no spin-wait on the GPU has completed within the timeout.

The `progress` parameter points to two words: the time at which a spin-wait last completed, and the `launch` parameter
of the last launch that timed out. A probe's clock operand is the time at which its wait began.
"""

from __future__ import annotations

from tritonkit.compiler.gsan.gpu.probes.common import FLUSH_REPORT, Probe, assemble_probe, emit_report_without_entries
from tritonkit.compiler.gsan.violations import ViolationKind

START_TIME_PROBE = "{ // spin: start\nmov.u64 $0, %globaltimer;\n}"
_MIN_WAIT_NS = 1_000_000  # The probes of a shorter wait access no memory.


def build_watchdog_probe(probe: Probe, timeout_ns: int, *, can_exit: bool, resets_on_progress: bool = True) -> str:
    """Return a probe that reports a timeout, then exits or traps. All waiting threads of the launch then do so too."""
    start_time = probe.get_clock_operand()
    text = f"""
        .reg .b64 now;
        mov.u64 now, %globaltimer; sub.u64 t, now, {start_time}; setp.lt.u64 p, t, {_MIN_WAIT_NS}; @p bra DONE;
        {probe.emit_parameter_load("pointer", "progress")} ld.volatile.global.v2.u64 {{s, t}}, [pointer];
        {probe.emit_parameter_load("key", "launch")} setp.eq.u64 p, t, key; @p bra NEXT;
        {"" if resets_on_progress else "mov.b64 s, 0;"} max.u64 s, s, {start_time};
        sub.s64 t, now, s; setp.lt.s64 p, t, {timeout_ns}; @p bra DONE;
        st.volatile.global.u64 [pointer + 8], key; mov.b64 address, {probe.get_address_operand(0)}; mov.b64 count, 1;
        {emit_report_without_entries(probe, ViolationKind.SPIN_TIMEOUT)}
    NEXT: {"exit;" if can_exit else FLUSH_REPORT + " trap;"}
    DONE: {probe.zero_results_ptx}"""
    return assemble_probe("spin: watchdog", [text])


def build_timeout_probe(probe: Probe, timeout_ns: int) -> str:
    """Return a probe that yields the timeout of an op that spins internally: minimal once the launch has timed out."""
    text = f"""
        {probe.emit_parameter_load("pointer", "progress")} ld.volatile.global.u64 t, [pointer + 8];
        {probe.emit_parameter_load("key", "launch")} setp.eq.u64 p, t, key;
        selp.b64 $0, {2 * _MIN_WAIT_NS}, {timeout_ns + _MIN_WAIT_NS}, p;"""
    return assemble_probe("spin: timeout", [text])


def build_progress_probe(probe: Probe) -> str:
    """Return a probe that stores the time at which a spin-wait completed."""
    text = f"""
        .reg .b64 now;
        mov.u64 now, %globaltimer; sub.u64 t, now, {probe.get_clock_operand()}; setp.ge.u64 p, t, {_MIN_WAIT_NS};
        {probe.emit_parameter_load("pointer", "progress")} @p st.volatile.global.u64 [pointer], now;
        {probe.zero_results_ptx}"""
    return assemble_probe("spin: progress", [text])
