"""Estimates the time of a workload.

Each op demands time of several resources. A program that is alone on its SM takes its *path time*: the waits for
memory, plus the work that cannot overlap. Resident programs overlap each other until one resource of the SM saturates,
and all SMs share the memory bandwidth. The constants describe Hopper, and are scaled by each target's rates.
"""

from __future__ import annotations

import enum
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.executor.values import Array
from tritonkit.compiler.performance.counts import Counts
from tritonkit.compiler.performance.hardware import CACHE_LINE_BYTES, SECTOR_BYTES, Hardware
from tritonkit.compiler.performance.workload import Workload

HOST_LAUNCH_SECONDS = 10e-6
"""The time that Triton's launch path takes on the host."""
_DISPATCH_SECONDS = 80e-9  # The interval at which one SM can start programs.
_KERNEL_OVERHEAD_SECONDS = 1.2e-6
_HIT_SECONDS, _MISS_SECONDS = 0.3e-6, 0.5e-6  # The latency of a load that hits, and misses, in L2.
_CACHE_BANDWIDTH_RATIO = 2.5  # Of L2 to memory, for tensors that fit in `_USABLE_CACHE_FRACTION` of L2.
_USABLE_CACHE_FRACTION = 0.7
_TRANSFER_BYTES_PER_CYCLE, _TRANSFER_CYCLES_PER_LINE = 56, 1.5  # Between one SM and L2.
_STORE_CYCLES_PER_LINE = 3.2  # A scattered store takes about twice as long as a scattered load.
# An SM tracks a limited number of outstanding requests, so narrow requests cannot saturate the memory.
_HIT_CYCLES_PER_REQUEST, _MISS_CYCLES_PER_REQUEST = 2.5, 6.2
_SPECIAL_LANES = 16
_WARP_CYCLES_PER_INSTRUCTION = 2  # One warp cannot issue faster, because of dependencies.
_L1_SPILL_BYTES = 64 << 10  # The spilled registers that the L1 cache of one SM retains.
_SPILL_BYTES_PER_ROUND_TRIP = 256  # Per thread.
_NORM_ORDER = 4  # Two equally loaded resources take 2 ** (1 / 4) times as long as one.


class Resource(enum.StrEnum):
    MEMORY = "memory"
    CACHE = "cache"  # The path between an SM and L2.
    SHARED = "shared memory"  # Including the L1 cache, which has the same pipeline.
    ARITHMETIC = "arithmetic"
    FLOAT64 = "float64"
    TENSOR = "tensor cores"
    SPILLS = "spills"  # Whichever resources they use.
    LATENCY = "latency"
    IMBALANCE = "imbalance"
    LAUNCH = "launch"


_SM_RESOURCES = (Resource.CACHE, Resource.SHARED, Resource.ARITHMETIC, Resource.FLOAT64, Resource.TENSOR)


@dataclass(frozen=True)
class Estimate:
    seconds: float
    bound: Resource
    memory_bytes: float  # Each byte of a tensor counts at most once as read and once as written.
    imbalance: float  # The longest path time of a program, relative to the mean.
    shares: dict[Resource, Array]  # The fraction of `seconds` that each entry causes through each resource.


def _combine_times(*seconds: float) -> float:
    """Return the time of overlapping activities: a smooth maximum."""
    return float(np.linalg.norm(seconds, _NORM_ORDER))


def _compute_memory_bytes(workload: Workload) -> tuple[Array, float]:
    """Return the bytes that each entry moves to or from memory if L2 serves every reuse, and the distinct bytes."""
    keys = [entry.site and (entry.site.origins, entry.site.is_load) for entry in workload.entries]
    transferred = Counter[Any]()
    for key, entry in zip(keys, workload.entries, strict=True):
        transferred[key] += entry.counts.transferred_bytes  # type: ignore[assignment]
    distinct = {
        key: min(byte_count, sum(workload.arguments[i].span_bytes if i >= 0 else math.inf for i in key[0]) or math.inf)
        for key, byte_count in transferred.items()
        if key and byte_count
    }
    memory_bytes = [
        entry.counts.transferred_bytes * distinct[key] / transferred[key] if key in distinct else 0
        for key, entry in zip(keys, workload.entries, strict=True)
    ]
    footprints = {origins: max(distinct.get((origins, flag), 0) for flag in (False, True)) for origins, _ in distinct}
    return np.array(memory_bytes), sum(footprints.values())


def _compute_demands(workload: Workload, hardware: Hardware, counts: Any) -> tuple[dict[Resource, Array], Array, Array]:
    """Return the seconds that each entry demands of each resource, its load latency, and its bytes of memory.

    The fields of `counts` are arrays over the entries. The demand for memory is for the whole GPU. The others are for
    one SM, summed over all programs.
    """
    model, target, cycle = workload.model, hardware.target, 1 / hardware.cycles_per_second
    memory_bytes, footprint = _compute_memory_bytes(workload)
    cache_bytes = hardware.cache_bytes * _USABLE_CACHE_FRACTION
    fits_cache = footprint <= cache_bytes
    miss_ratio = memory_bytes / np.maximum(counts.transferred_bytes, 1) * (not fits_cache)
    latency = _HIT_SECONDS + (_MISS_SECONDS - _HIT_SECONDS) * miss_ratio

    resident_count = min(workload.programs_per_sm, math.ceil(workload.program_count / target.sm_count))
    thread_count = model.warp_count * target.warp_size
    frame_bytes = max(model.costs.spilled_registers * 4 * thread_count * resident_count, 1)
    spill_misses = counts.spill_bytes * max(1 - _L1_SPILL_BYTES / frame_bytes, 0)
    spill_memory_bytes = spill_misses * max(1 - cache_bytes / (frame_bytes * target.sm_count), 0)
    spill_round_trips = spill_misses / (thread_count * _SPILL_BYTES_PER_ROUND_TRIP)

    request_cycles = _HIT_CYCLES_PER_REQUEST + (_MISS_CYCLES_PER_REQUEST - _HIT_CYCLES_PER_REQUEST) * miss_ratio
    spill_transfers = np.maximum(spill_misses, counts.spill_bytes / 2)  # Stores write through L1.
    is_store = [bool(entry.site and not entry.site.is_load) for entry in workload.entries]
    transfer_cycles = np.maximum.reduce(
        [
            (counts.transferred_bytes + spill_transfers) / _TRANSFER_BYTES_PER_CYCLE,
            counts.transferred_lines * np.where(is_store, _STORE_CYCLES_PER_LINE, _TRANSFER_CYCLES_PER_LINE),
            np.minimum(counts.requests, counts.transferred_bytes / SECTOR_BYTES) * request_cycles,  # The others hit L1.
        ]
    )
    lane_cycles = [counts.instructions / hardware.float32_lanes, counts.special_instructions / _SPECIAL_LANES]
    wavefronts = counts.shared_wavefronts * (counts.tensor_flops == 0)  # The tensor rate includes WGMMA's own reads.
    l1_cycles = np.maximum(counts.cache_lines, wavefronts)  # An asynchronous copy overlaps the two.
    cached_bytes = memory_bytes / (_CACHE_BANDWIDTH_RATIO if fits_cache else 1)
    demands = {
        Resource.MEMORY: (cached_bytes + spill_memory_bytes) / hardware.memory_bandwidth,
        Resource.CACHE: transfer_cycles * cycle,
        Resource.SHARED: (l1_cycles + counts.spill_bytes / CACHE_LINE_BYTES) * cycle,
        Resource.ARITHMETIC: max(lane_cycles, key=np.sum) * target.warp_size * cycle,
        Resource.FLOAT64: counts.float64_instructions * target.warp_size / hardware.float64_lanes * cycle,
        Resource.TENSOR: counts.tensor_flops * target.sm_count / hardware.tensor_throughput,
        Resource.LATENCY: (counts.round_trips + spill_round_trips) * latency + counts.sync_cycles * cycle,
    }
    return demands, latency, memory_bytes


def _estimate_sm_seconds(workload: Workload, sm_count: int, path_seconds: float, busy_seconds: float) -> float:
    """Return the time of the most loaded SM, if each program keeps its scarcest resource busy for `busy_seconds`."""

    def get_wave_seconds(resident_count: float) -> float:
        return _combine_times(path_seconds, max(resident_count**_NORM_ORDER - 1, 0) ** (1 / _NORM_ORDER) * busy_seconds)

    program_count = workload.program_count / sm_count
    if not workload.has_whole_waves:
        resident_count = max(min(workload.programs_per_sm, program_count), 1)
        return get_wave_seconds(resident_count) * max(program_count / resident_count, 1)
    wave_count, remainder = divmod(math.ceil(program_count), workload.programs_per_sm)
    return wave_count * get_wave_seconds(workload.programs_per_sm) + bool(remainder) * get_wave_seconds(remainder)


def _compute_program_weights(workload: Workload, entry_seconds: Array) -> Array:
    """Return the path time of each counted program, relative to the mean."""
    block_counts = workload.block_counts
    block_seconds = np.bincount([entry.block for entry in workload.entries], entry_seconds, block_counts.shape[1])
    weights = block_counts @ (block_seconds / np.maximum(block_counts.mean(0), 1e-30))
    return weights / weights.mean() if weights.any() else np.ones(1)


def _find_background_entries(workload: Workload, counts: Any) -> Array:
    """Return a mask of the prefetched loads, and of the bookkeeping that runs while the tensor cores do."""
    is_prefetched = np.array([entry.is_prefetched for entry in workload.entries])
    blocks = np.array([entry.block for entry in workload.entries])
    is_pipelined = np.isin(blocks, np.intersect1d(blocks[is_prefetched], blocks[counts.tensor_flops > 0]))
    work = counts.flops + counts.requested_bytes + counts.shared_wavefronts + counts.spill_bytes
    return is_prefetched | (is_pipelined & (work == 0))


def _estimate_path(
    workload: Workload, hardware: Hardware, counts: Any, demands: dict[Resource, Array], latency: Array
) -> tuple[float, Array]:
    """Return the mean path time of a program, and the seconds for which each entry makes all programs wait."""
    is_background = _find_background_entries(workload, counts)
    warp_instructions = (counts.instructions + counts.float64_instructions) / workload.model.warp_count
    issue_times = warp_instructions * _WARP_CYCLES_PER_INSTRUCTION / hardware.cycles_per_second
    transfers = [demands[Resource.CACHE], demands[Resource.SHARED]]
    arithmetic = [demands[Resource.ARITHMETIC], demands[Resource.FLOAT64], issue_times]
    waits, prefetch_waits = demands[Resource.LATENCY] * ~is_background, counts.prefetch_trips * latency
    phases = [max(part[~is_background].sum() for part in parts) for parts in (transfers, arithmetic)]
    phases.append(demands[Resource.TENSOR].sum())
    # The compiler interleaves matrix instructions on registers with other work. Otherwise a program runs in phases.
    is_interleaved = any(e.op and e.op.name == "tt.dot" and e.counts.tensor_flops for e in workload.entries)
    foreground_seconds = math.hypot(*phases) if is_interleaved else sum(phases)
    background_seconds = max(part[is_background].sum() for part in (*transfers, *arithmetic, prefetch_waits))
    path_seconds = float(waits.sum() + max(foreground_seconds, background_seconds)) / workload.program_count
    return path_seconds, waits + prefetch_waits * (background_seconds > foreground_seconds)


def _estimate_finish_seconds(workload: Workload, weights: Array, path_seconds: float, balanced_seconds: float) -> float:
    """Return when the last program ends, if each starts once all but one wave of those before it have ended."""
    wave_size = workload.model.target.sm_count * workload.programs_per_sm
    resident_rows = min(math.ceil(len(weights) * wave_size / workload.program_count), len(weights))
    finished_work = np.concatenate([np.zeros(resident_rows), np.cumsum(weights)])[: len(weights)] / len(weights)
    return float((finished_work * balanced_seconds + weights * path_seconds).max())


def _attribute_time(
    demands: dict[Resource, Array], loads: dict[Resource, float], is_spill: Array
) -> dict[Resource, Array]:
    """Return `Estimate.shares`. Loads are squared, so that a resource with slack receives little of the time."""
    load_sum = sum(load**2 for load in loads.values()) or 1
    shares = {key: demands[key] / (demands[key].sum() or 1) * load**2 / load_sum for key, load in loads.items()}
    spill_shares = np.sum(list(shares.values()), 0) * is_spill
    return {key: share * ~is_spill for key, share in shares.items()} | {Resource.SPILLS: spill_shares}


@cache_per_kernel
def estimate_time(workload: Workload, hardware: Hardware) -> Estimate:
    """Return the estimated time of one launch of `workload` on the GPU."""
    counts: Any = Counts(*np.array([entry.counts for entry in workload.entries], float).T)
    demands, latency, memory_bytes = _compute_demands(workload, hardware, counts)
    path_seconds, demands[Resource.LATENCY] = _estimate_path(workload, hardware, counts, demands, latency)
    program_count, sm_count = workload.program_count, hardware.target.sm_count
    seconds = {resource: float(demand.sum()) / program_count for resource, demand in demands.items()}
    busy_seconds = max(seconds[resource] for resource in _SM_RESOURCES)
    path_seconds = max(path_seconds, busy_seconds)
    memory_seconds, dispatch_seconds = (
        seconds[Resource.MEMORY] * program_count,
        _DISPATCH_SECONDS * program_count / sm_count,
    )
    sm_seconds = _estimate_sm_seconds(workload, sm_count, path_seconds, busy_seconds)
    total_seconds = balanced_seconds = _combine_times(sm_seconds, memory_seconds, dispatch_seconds)

    weights = _compute_program_weights(
        workload, np.sum([demands[key] for key in (*_SM_RESOURCES, Resource.LATENCY)], 0)
    )
    if not workload.is_balanced and np.ptp(weights):
        total_seconds = max(total_seconds, _estimate_finish_seconds(workload, weights, path_seconds, balanced_seconds))

    sequence_length = math.ceil(program_count / sm_count)
    loads = {resource: seconds[resource] * sequence_length for resource in _SM_RESOURCES}
    loads[Resource.MEMORY] = memory_seconds
    loads[Resource.LATENCY] = seconds[Resource.LATENCY] * math.ceil(sequence_length / workload.programs_per_sm)
    shares = _attribute_time(demands, loads, counts.spill_bytes > 0)
    loads[Resource.IMBALANCE] = total_seconds - balanced_seconds
    loads[Resource.LAUNCH] = dispatch_seconds + _KERNEL_OVERHEAD_SECONDS
    return Estimate(
        total_seconds + _KERNEL_OVERHEAD_SECONDS,
        Resource.SPILLS if shares[Resource.SPILLS].sum() > 1 / 2 else max(loads, key=loads.__getitem__),
        float(memory_bytes.sum()),
        float(weights.max()),
        shares,
    )
