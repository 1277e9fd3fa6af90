"""Timeouts for spin loops, so that a loop that never exits does not hang the GPU."""

from tritonkit.compiler.analysis.synchronization import is_polling_op, is_system_scoped
from tritonkit.compiler.gsan.gpu.probes import spin
from tritonkit.compiler.gsan.gpu.probes.common import ParameterNameGetter, Probe
from tritonkit.compiler.gsan.kernel_info import KernelInfo, Site
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Value
from tritonkit.compiler.ir.ops import MemoryOp
from tritonkit.compiler.ir.types import I32, I64

TIMEOUT_SECONDS = 5.0
PEER_TIMEOUT_SECONDS = 60.0
"""For a flag that another process may set. That process may still be compiling its kernel."""
_OPS_PREVENTING_EXIT = ("ttg.warp_specialize", "ttng.tmem_alloc")


def _get_timeout_ns(site: Site) -> int:
    may_wait_for_peer = site.has_unknown_provenance or is_system_scoped(site.access.op)
    return int(1e9 * (PEER_TIMEOUT_SECONDS if may_wait_for_peer else TIMEOUT_SECONDS))


def insert_spin_timeouts(kernel_info: KernelInfo, get_parameter_name: ParameterNameGetter) -> None:
    """Add a timeout to each unbounded spin loop, and to each `tt.atomic_poll` that has none."""
    module, sites = (
        kernel_info.module,
        {site.access.op: site for site in kernel_info.sites if is_polling_op(site.access.op)},
    )
    is_clustered = module.top.get_integer("ttg.num-ctas") > 1
    can_exit = not is_clustered and not any(op.name in _OPS_PREVENTING_EXIT for op in module.top.walk())

    def create_probe(site: Site) -> Probe:
        return Probe(site.index, 1, 1, 1, False, 0, is_clustered, get_parameter_name, clock_count=1)

    def emit_probe(builder: Builder, probe: Probe, ptx: str, start_time: Value) -> None:
        builder.inline_asm(ptx, probe.constraints, [builder.constant(0, I64), start_time], I32)

    for loop, poll in kernel_info.unbounded_spin_loops.items():
        site = sites[poll]
        probe, start_time = create_probe(site), Builder(loop).inline_asm(spin.START_TIME_PROBE, "=l", [], I64)
        ptx = spin.build_watchdog_probe(probe, _get_timeout_ns(site), can_exit=can_exit)
        emit_probe(Builder(loop.get_body().ops[0]), probe, ptx, start_time)
        emit_probe(Builder(loop, after=True), probe, spin.build_progress_probe(probe), start_time)
    for op, site in sites.items():
        if op.name == "tt.atomic_poll" and not MemoryOp(op).timeout:
            probe, poll_builder = create_probe(site), Builder(op)
            start_time = poll_builder.inline_asm(spin.START_TIME_PROBE, "=l", [], I64)
            op.operands.append(
                poll_builder.inline_asm(spin.build_timeout_probe(probe, _get_timeout_ns(site)), "=l", [], I64)
            )
            ptx = spin.build_watchdog_probe(probe, _get_timeout_ns(site), can_exit=can_exit, resets_on_progress=False)
            emit_probe(Builder(op, after=True), probe, ptx, start_time)
