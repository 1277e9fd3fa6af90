"""Rules about the grid and the residency of its programs. Their advice points at the kernel's definition."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.performance.advice.proposals import AdviceKind, Proposal
from tritonkit.compiler.performance.workload import Entry, Workload

_MIN_FILLED_FRACTION = 0.85  # Of the SMs. A grid of 128 programs on 132 SMs is not underfilled.
_MAX_LOW_OCCUPANCY, _GOOD_OCCUPANCY = 0.25, 0.5  # As fractions of the threads that an SM can hold.
_NVIDIA_TENSOR_CORE_WARPS, _AMD_TENSOR_CORE_WARPS = 8, 4  # Per SM. They can saturate the tensor cores.
_MIN_IMBALANCE = 1.5
_MERGE_FACTOR = 16
_MAX_TINY_PROGRAM_BYTES = 2048


def resize_programs(workload: Workload, factor: float) -> Workload:
    """Return `workload` divided among `factor` times as many programs.

    The iterations of a loop are divided too, but each program still waits once for each load. A recurrent loop keeps
    all its iterations, so only its blocks shrink.
    """

    def divide_waits(total: float) -> float:
        return max(total * min(factor, 1), min(total, workload.program_count) * factor)

    def resize_entry(entry: Entry) -> Entry:
        counts = entry.counts
        if entry.op in workload.model.recurrent_ops:
            waits = ("round_trips", "prefetch_trips", "sync_cycles")
            return entry.replace_counts(**{name: getattr(counts, name) * factor for name in waits})
        return entry.replace_counts(
            round_trips=divide_waits(counts.round_trips), prefetch_trips=divide_waits(counts.prefetch_trips)
        )

    return replace(workload.map_entries(resize_entry), program_count=workload.program_count * factor)


def _is_underfilled(workload: Workload) -> bool:
    return workload.program_count < _MIN_FILLED_FRACTION * workload.model.target.sm_count


def propose_larger_grid(workload: Workload) -> Proposal | None:
    if not _is_underfilled(workload):
        return None
    program_count, sm_count = workload.program_count, workload.model.target.sm_count
    is_tensor_bound = bool(workload.totals.tensor_flops)
    full_count = sm_count * (1 if is_tensor_bound else workload.programs_per_sm)
    splitting = ", or split each program's loop among several and combine their results"
    message = (
        f"The grid has {program_count:,.0f} of the {sm_count} programs that would give each SM one, and "
        f"{sm_count * workload.programs_per_sm:,.0f} could be resident. Launch more programs: use smaller blocks"
        f"{'' if workload.model.recurrent_ops else splitting}."
    )
    changed = resize_programs(workload, full_count / program_count)
    return Proposal(AdviceKind.UNDERFILLED_GRID, workload.model.definition_line, changed, lambda: message)


def propose_whole_waves(workload: Workload) -> Proposal | None:
    program_count, sm_count = round(workload.program_count), workload.model.target.sm_count
    if program_count <= sm_count:
        return None
    wave_size = sm_count * round(workload.programs_per_sm)
    if program_count < wave_size:
        evidence = (
            f"{program_count:,} programs on {sm_count} SMs give {program_count % sm_count} of the SMs "
            f"{math.ceil(program_count / sm_count)} programs, and the others one fewer."
        )
    else:
        evidence = (
            f"{program_count:,} programs run in {program_count / wave_size:.2f} waves of {wave_size:,}, so most of the "
            "GPU is idle during the last wave."
        )
    step = wave_size if program_count > wave_size else sm_count
    message = f"{evidence} Choose block sizes that make the grid a multiple of {step:,}, slightly less, or much larger."
    changed = replace(workload, has_whole_waves=False)
    return Proposal(AdviceKind.PARTIAL_WAVE, workload.model.definition_line, changed, lambda: message)


def _describe_occupancy(workload: Workload, resident_count: int) -> str:
    model, costs = workload.model, workload.model.costs
    if resident_count < workload.programs_per_sm:
        change = (
            f"The grid has only {workload.program_count:,.0f} programs: launch more, or use larger blocks with more "
            "warps."
        )
    elif model.occupancy.limiter == "shared memory":
        change = (
            f"The limit is shared memory, {costs.shared_bytes:,} bytes per program: lower `num_stages`, use smaller "
            "blocks or buffers, or raise `num_warps`."
        )
    elif model.occupancy.limiter == "registers":
        change = (
            f"The limit is registers, {costs.vector_registers} per thread: use smaller blocks, or raise `num_warps`."
        )
    else:
        change = f"The limit is {resident_count} programs per SM: use larger blocks, and raise `num_warps` with them."
    max_count = model.target.threads_per_sm // model.target.warp_size
    return f"Each SM holds {resident_count * model.warp_count} of {max_count} warps, too few to hide latency. {change}"


def propose_higher_occupancy(workload: Workload) -> Proposal | None:
    model, target = workload.model, workload.model.target
    resident_count = min(round(workload.programs_per_sm), math.ceil(workload.program_count / target.sm_count))
    resident_warps, max_warps = resident_count * model.warp_count, target.threads_per_sm // target.warp_size
    sufficient_warps = _GOOD_OCCUPANCY * max_warps
    if workload.totals.tensor_flops:
        sufficient_warps = _AMD_TENSOR_CORE_WARPS if target.is_amd else _NVIDIA_TENSOR_CORE_WARPS
    if _is_underfilled(workload):
        return None
    if resident_warps < min(sufficient_warps, _MAX_LOW_OCCUPANCY * max_warps):
        sufficient_count = math.ceil(sufficient_warps / model.warp_count)
        # A whole factor keeps the distribution of programs among SMs, which is the subject of `propose_whole_waves`.
        factor = math.ceil(sufficient_count / math.ceil(workload.program_count / target.sm_count))
        programs_per_sm = max(sufficient_count, workload.programs_per_sm)
        changed = replace(resize_programs(workload, factor), programs_per_sm=programs_per_sm)
    elif model.occupancy.limiter == "program slots" and resident_count == workload.programs_per_sm:
        changed = resize_programs(workload, 1 / _MERGE_FACTOR)
    else:
        return None
    return Proposal(
        AdviceKind.LOW_OCCUPANCY, model.definition_line, changed, lambda: _describe_occupancy(workload, resident_count)
    )


def propose_fewer_programs(workload: Workload) -> Proposal | None:
    """Propose larger programs, for a workload whose time is that of starting them."""
    is_tiny = workload.totals.requested_bytes <= _MAX_TINY_PROGRAM_BYTES * workload.program_count
    if not is_tiny or workload.model.occupancy.limiter == "program slots":  # That draws `low-occupancy` instead.
        return None
    message = (
        f"The GPU takes longer to start {workload.program_count:,.0f} programs than to run them: each accesses "
        f"{workload.totals.requested_bytes / workload.program_count:,.0f} bytes. Use larger blocks, or loop over "
        "several in each program."
    )
    changed = resize_programs(workload, 1 / _MERGE_FACTOR)
    return Proposal(AdviceKind.LAUNCH_BOUND, workload.model.definition_line, changed, lambda: message)


def _describe_imbalance(workload: Workload) -> str:
    model, counts = workload.model, workload.block_counts
    excess = counts.max(0) - counts.mean(0)
    loops = [index for index, block in enumerate(model.blocks) if block.parent.has_trait(Trait.LOOP) and excess[index]]
    if loops and (line := model.lines[model.blocks[index := max(loops, key=excess.__getitem__)].parent]):
        evidence = (
            f"The loop at line {line.line} runs up to {counts[:, index].max():,.0f} iterations in one program, against "
            f"a mean of {counts[:, index].mean():,.1f}"
        )
    else:
        evidence = f"The programs take {len(np.unique(counts, axis=0))} different paths of unequal length"
    return (
        f"{evidence}, so most SMs are idle while the longest finish. Split the long ones into pieces of equal size, or "
        "give them the lowest program ids."
    )


def propose_balancing(workload: Workload) -> Proposal | None:
    counts = workload.block_counts
    if (counts.max(0) < _MIN_IMBALANCE * counts.mean(0))[counts.any(0)].all():
        return None
    changed = replace(workload, is_balanced=True)
    return Proposal(
        AdviceKind.LOAD_IMBALANCE, workload.model.definition_line, changed, lambda: _describe_imbalance(workload)
    )
