"""Rules about accesses to global and shared memory."""

from __future__ import annotations

from collections.abc import Container

from tritonkit.compiler.analysis.memory_accesses import PointerAccess
from tritonkit.compiler.ir.locations import get_variable_name
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import OpView, Trait
from tritonkit.compiler.ir.types import Kind
from tritonkit.compiler.performance.accesses import AccessSite
from tritonkit.compiler.performance.advice.alignment import compute_aligned_vector_bytes, find_unaligned_values
from tritonkit.compiler.performance.advice.proposals import AdviceKind, Proposal, format_other_lines, rank_lines
from tritonkit.compiler.performance.counts import Counts, sum_counts
from tritonkit.compiler.performance.hardware import CACHE_LINE_BYTES, MAX_VECTOR_BYTES, SECTOR_BYTES
from tritonkit.compiler.performance.kernel_model import DOT_OPS, KernelModel
from tritonkit.compiler.performance.slicing import is_polling_loop
from tritonkit.compiler.performance.workload import Entry, Workload

_MIN_WASTE = 1.9  # Of sectors or wavefronts, relative to their minimum.
_MIN_AMD_WAVEFRONT_WASTE = 3.9  # The grouping of lanes is approximate there, by up to a factor of 2.
_MIN_PIPELINED_BYTES = 4  # An asynchronous copy moves at least this much for each thread.
_MIN_PIPELINED_ITERATIONS = 4
_PREFETCH_DISTANCE = 2  # That of `num_stages=3`.


def _wastes_sectors(entry: Entry) -> bool:
    return entry.counts.sectors >= _MIN_WASTE * max(entry.counts.min_sectors, 1)


def _get_possible_bytes(model: KernelModel, entry: Entry) -> int:
    """Return the widest vector that the addresses of `entry` permit.

    For `offsets % count` with an unaligned `count`, Triton proves no contiguity and may lay lanes across the rows. The
    sampled addresses are then contiguous along another dimension than the one that was measured.
    """
    site = entry.site
    assert site and site.layout
    can_reorder = not (model.kernel.is_gluon or site.access.op.has_trait(Trait.ATOMIC) or site.layout.replica_bits)
    if can_reorder and entry.contiguous_bytes <= site.vector_bytes and _wastes_sectors(entry):
        return max(compute_aligned_vector_bytes(model, site), entry.contiguous_bytes)
    return entry.contiguous_bytes


def _is_uncoalesced(model: KernelModel, entry: Entry) -> bool:
    """Return whether the requests of `entry` waste sectors for another reason than the width of its vectors."""
    if not entry.site or not entry.site.layout or not _wastes_sectors(entry):
        return False
    return _get_possible_bytes(model, entry) <= entry.site.vector_bytes


def _is_unvectorized(model: KernelModel, entry: Entry) -> bool:
    if not entry.site or not entry.site.layout or entry.site.access.op.has_trait(Trait.ATOMIC):
        return False
    if entry.site.layout.replica_bits and not model.kernel.is_gluon:  # Triton chose the layout of its user.
        return False
    return _get_possible_bytes(model, entry) > entry.site.vector_bytes and entry.counts.requests > 0


def _make_contiguous(entry: Entry, vector_bytes: int) -> Entry:
    """Return `entry` as it would be if each request accessed adjacent vectors of `vector_bytes`."""
    assert entry.site
    counts, factor = entry.counts, entry.site.vector_bytes / vector_bytes
    requests = counts.requests * factor
    sectors = min(counts.min_sectors, max(requests, counts.min_sectors * factor, counts.requested_bytes / SECTOR_BYTES))
    lines = max(requests, sectors * SECTOR_BYTES / CACHE_LINE_BYTES)
    return entry.replace_counts(
        requests=requests,
        sectors=sectors,
        cache_lines=min(counts.cache_lines, lines),
        transferred_bytes=min(counts.transferred_bytes, sectors * SECTOR_BYTES),
        transferred_lines=min(counts.transferred_lines, lines),
        instructions=counts.instructions * factor,
    )


def _prefetch_load(entry: Entry) -> Entry:
    trips = entry.counts.round_trips / _PREFETCH_DISTANCE
    return entry.replace_counts(round_trips=0, prefetch_trips=trips)._replace(is_prefetched=True)


def format_access(workload: Workload, site: AccessSite) -> str:
    names = " or ".join(f"`{workload.arguments[index].name}`" for index in sorted(site.origins) if index >= 0)
    return f"the {site.access.kind} of {names}" if names else f"this {site.access.kind}"


def _find_address_inputs(model: KernelModel, op: Op) -> set[Value]:
    return model.flow.find_data_dependencies(OpView(op).get_values("pointer"))


def _describe_coalescing(workload: Workload, entry: Entry) -> str:
    assert entry.site
    site, counts, model = entry.site, entry.counts, workload.model
    evidence = (
        f"Each request of {format_access(workload, site)} touches {counts.sectors / counts.requests:.0f} sectors, "
        f"where adjacent addresses would need {counts.min_sectors / counts.requests:.0f}."
    )
    if site.is_load and counts.transferred_bytes < _MIN_WASTE * counts.requested_bytes:
        change = (
            "Order the layout so that adjacent lanes lie along the contiguous dimension."
            if model.kernel.is_gluon
            else "Show Triton which dimension is contiguous: make its stride a `tl.constexpr`, and index it in "
            "ascending order."
        )
    elif any(
        value.producer and value.producer in model.sites and value.type.shape
        for value in _find_address_inputs(model, site.access.op)
    ):
        change = "Its indices are loaded from memory: sort them, or access a contiguous row for each index."
    else:
        layouts = [f"`{a.name}` has strides {a.strides}" for i, a in enumerate(workload.arguments) if i in site.origins]
        change = (
            "Index the dimension of stride 1 with `tl.arange`, in a 2D tile if necessary, or change the tensor's "
            f"layout with `.contiguous()`{f' ({layouts[0]})' if layouts else ''}."
        )
    return f"{evidence} {change}"


def propose_coalescing(workload: Workload) -> Proposal | None:
    if not (entries := [entry for entry in workload.entries if _is_uncoalesced(workload.model, entry)]):
        return None
    lines = rank_lines(entries, lambda entry: entry.counts.sectors)
    worst = max((entry for entry in entries if entry.line == lines[0]), key=lambda entry: entry.counts.sectors)
    changes = {entry.op: _make_contiguous(entry, entry.site.max_vector_bytes) for entry in entries if entry.site}
    return Proposal(
        AdviceKind.UNCOALESCED_ACCESS,
        lines[0],
        workload.replace_entries(changes),
        lambda: _describe_coalescing(workload, worst) + format_other_lines(lines),
    )


def _describe_alignment(workload: Workload, value: Value) -> str:
    model = workload.model
    if load := value.producer:
        name, line = get_variable_name(model.module, load.location), model.lines[load]
        subject = f"`{name}`" if name else "the value"
        return (
            f"The alignment of {subject}, loaded at line {line.line if line else '?'}, is unknown: if it is a "
            f"multiple of {MAX_VECTOR_BYTES}, say so with `tl.multiple_of`."
        )
    argument = workload.arguments[model.module.kernel.get_body().args.index(value)]
    if value.type.kind is Kind.POINTER:
        return f"`{argument.name}` is not known to be aligned to {MAX_VECTOR_BYTES} bytes: pass an aligned tensor."
    if not (number := int(argument.value or 0)) % MAX_VECTOR_BYTES:
        return f"The alignment of `{argument.name}` is unknown: remove it from `do_not_specialize`."
    alternative = ", or make it a `tl.constexpr`" * (number % 4 == 0)
    return (
        f"`{argument.name}` is {number}, so Triton assumes no alignment: pad it to a multiple of {MAX_VECTOR_BYTES}"
        f"{alternative}."
    )


def _describe_vectorization(workload: Workload, entry: Entry, is_pipelining_lost: bool) -> str:
    assert entry.site
    values = find_unaligned_values(workload.model, entry.site)
    possible_bytes = _get_possible_bytes(workload.model, entry)
    if values:
        change = " ".join(_describe_alignment(workload, value) for value in values)
    elif values is None or not workload.model.kernel.is_gluon:
        change = (
            "Triton cannot prove that the addresses are contiguous and the mask is uniform within a vector: use "
            "`tl.max_contiguous` and `tl.multiple_of` on the offsets, or make their factors `tl.constexpr`."
        )
    else:
        change = "Its layout limits the width: give each thread more adjacent elements (`size_per_thread`)."
    return (
        f"Each thread of {format_access(workload, entry.site)} moves {entry.site.vector_bytes} of a possible "
        f"{possible_bytes} bytes at a time{', too few to be pipelined' * is_pipelining_lost}. {change}"
    )


def find_loop(op: Op) -> Op | None:
    return next((outer for outer in op.iter_ancestors() if outer.has_trait(Trait.LOOP)), None)


def _has_dot(loop: Op | None) -> bool:
    return loop is not None and any(op.name in DOT_OPS for op in loop.walk())


def _is_too_narrow_to_pipeline(entry: Entry) -> bool:
    site = entry.site
    if not site or not site.layout or not site.is_load or entry.is_prefetched:
        return False
    return site.vector_bytes < _MIN_PIPELINED_BYTES and _has_dot(find_loop(site.access.op))


def propose_vectorization(workload: Workload) -> Proposal | None:
    if not (entries := [entry for entry in workload.entries if _is_unvectorized(workload.model, entry)]):
        return None
    lines = rank_lines(entries, lambda entry: entry.counts.requests)
    worst = max((entry for entry in entries if entry.line == lines[0]), key=lambda entry: entry.counts.requests)
    changes = {entry.op: _make_contiguous(entry, _get_possible_bytes(workload.model, entry)) for entry in entries}
    narrow_entries = list(filter(_is_too_narrow_to_pipeline, entries))
    changes |= {entry.op: _prefetch_load(changes[entry.op]) for entry in narrow_entries}
    staged_values = {entry.op.result for entry in narrow_entries if entry.op}
    for entry in workload.entries:  # The stores to shared memory become part of the asynchronous copies.
        if entry.op and entry.op.has_trait(Trait.ALLOCATION) and not staged_values.isdisjoint(entry.op.operands):
            changes[entry.op] = entry._replace(counts=entry.counts.scale(1 / 4))
    return Proposal(
        AdviceKind.UNVECTORIZED_ACCESS,
        lines[0],
        workload.replace_entries(changes),
        lambda: _describe_vectorization(workload, worst, worst in narrow_entries) + format_other_lines(lines),
    )


def _describe_bank_conflict(model: KernelModel, entries: list[Entry]) -> str:
    totals, worst = sum_counts(e.counts for e in entries), max(entries, key=lambda e: e.counts.shared_wavefronts)
    assert worst.op
    if worst.op.has_trait(Trait.LAYOUT_ONLY):
        change = "It converts a layout: avoid the transpose or reshape that needs this, or change the block shape."
    elif model.kernel.is_gluon:
        change = (
            "Swizzle the buffer (raise `max_phase` of its `SwizzledSharedLayout`, or use `NVMMASharedLayout`), pad its "
            "rows, or access it along its contiguous dimension."
        )
    elif worst.op.name in ("tt.reduce", "tt.scan"):
        change = "It reduces across warps: accumulate the whole tile and reduce once, or change the block shape."
    else:
        change = (
            "Triton transposes this operand of a dot in shared memory: store the tensor so that the dimension that is "
            "summed is contiguous, or use a 16-bit type."
        )
    return (
        f"Shared memory takes {totals.shared_wavefronts:,.0f} wavefronts here, "
        f"{totals.shared_wavefronts / totals.min_shared_wavefronts:.1f} times as many as without conflicts. {change}"
    )


def propose_conflict_removal(workload: Workload) -> Proposal | None:
    min_waste = _MIN_AMD_WAVEFRONT_WASTE if workload.model.target.is_amd else _MIN_WASTE
    entries = [e for e in workload.entries if e.counts.shared_wavefronts > min_waste * e.counts.min_shared_wavefronts]
    if not entries:
        return None
    lines = rank_lines(entries, lambda entry: entry.counts.shared_wavefronts - entry.counts.min_shared_wavefronts)
    changes = {e.op: e.replace_counts(shared_wavefronts=e.counts.min_shared_wavefronts) for e in entries}
    worst_entries = [entry for entry in entries if entry.line == lines[0]]
    return Proposal(
        AdviceKind.BANK_CONFLICT,
        lines[0],
        workload.replace_entries(changes),
        lambda: _describe_bank_conflict(workload.model, worst_entries) + format_other_lines(lines),
    )


def _can_prefetch(workload: Workload, entry: Entry, loop: Op) -> bool:
    """Return whether `entry` is a load that could be issued an iteration of `loop` early without changing its value."""
    model, site = workload.model, entry.site
    if not site or not site.is_load or entry.is_prefetched or site.access.op.get_flag("isVolatile"):
        return False
    if isinstance(site.access, PointerAccess) and site.layout and site.vector_bytes < _MIN_PIPELINED_BYTES:
        return False
    loop_sites = [model.sites[op] for op in loop.walk() if op in model.sites]
    if any(not other.is_load and other.origins & site.origins for other in loop_sites):
        return False
    carried_values = [arg for region in loop.regions for arg in region[0].args]
    address_inputs = model.flow.find_data_dependencies(site.access.op.operands[:1])
    carried_inputs = model.flow.find_data_dependencies(address_inputs.intersection(carried_values))
    return not any(other.access.op.results and other.access.op.result in carried_inputs for other in loop_sites)


def _get_stage_count(model: KernelModel, loop: Op) -> int:
    return loop.get_integer("tt.num_stages", model.kernel.compiled.metadata.num_stages)


def _describe_pipelining(workload: Workload, loop: Op, entries: list[Entry]) -> str:
    model = workload.model
    numbers = sorted({entry.line.line for entry in entries if entry.line})
    if model.kernel.is_gluon:
        change = "Issue asynchronous copies into several buffers, two iterations ahead."
    elif loop.has_trait(Trait.WHILE):
        change = "Triton does not pipeline a `while` loop: write it as `for ... in tl.range(..., num_stages=3)`."
    elif any(entry.op and entry.op.parent is not loop.get_body() for entry in entries):
        change = "Triton does not pipeline a load under an `if`: use a mask instead, and `tl.range(..., num_stages=3)`."
    elif _has_dot(loop) and _get_stage_count(model, loop) < 2:
        change = f"`num_stages` is {_get_stage_count(model, loop)}: raise it to 3."
    else:
        change = "Iterate with `tl.range(..., num_stages=3)`, which also pipelines loads that feed no dot."
    iteration_count = workload.get_mean_execution_count(loop.get_body(-1).ops[0])
    return (
        f"Each of a program's {iteration_count:,.0f} iterations waits for the loads at line{'s' * (len(numbers) > 1)} "
        f"{', '.join(map(str, numbers))}, and other programs do not hide the latency. {change}"
    )


def _is_while_overhead(entry: Entry, loops: Container[Op | None]) -> bool:
    """Return whether `entry` converts the layout of pointers in one of `loops`. Triton avoids that in a `for` loop."""
    if not (op := entry.op) or not op.has_trait(Trait.LAYOUT_ONLY) or not op.result.type.has_pointers:
        return False
    return (loop := find_loop(op)) is not None and loop in loops and loop.has_trait(Trait.WHILE)


def propose_pipelining(workload: Workload, *, is_explicit: bool) -> Proposal | None:
    """Propose prefetching: with `is_explicit` in the loops that have a dot or one stage, and without in the others."""
    model, entries_by_loop = workload.model, dict[Op, list[Entry]]()
    for entry in workload.entries:
        if not entry.site or not (loop := find_loop(entry.site.access.op)) or is_polling_loop(model.flow, loop):
            continue
        execution_count = workload.get_mean_execution_count(entry.site.access.op)
        if (
            (_has_dot(loop) or _get_stage_count(model, loop) < 2) == is_explicit
            and execution_count >= _MIN_PIPELINED_ITERATIONS * workload.get_mean_execution_count(loop)
            and _can_prefetch(workload, entry, loop)
        ):
            entries_by_loop.setdefault(loop, []).append(entry)
    if not entries_by_loop:
        return None
    worst = max(entries_by_loop, key=lambda loop: sum(entry.counts.round_trips for entry in entries_by_loop[loop]))
    changes = {entry.op: _prefetch_load(entry) for entries in entries_by_loop.values() for entry in entries}
    changes |= {e.op: e._replace(counts=Counts()) for e in workload.entries if _is_while_overhead(e, entries_by_loop)}
    lines = [
        model.lines[loop]
        for loop in (worst, *entries_by_loop)
        if loop is worst or model.lines[loop] != model.lines[worst]
    ]
    return Proposal(
        AdviceKind.UNPIPELINED_LOOP,
        lines[0],
        workload.replace_entries(changes),
        lambda: (
            _describe_pipelining(workload, worst, entries_by_loop[worst])
            + format_other_lines(list(dict.fromkeys(lines)))
        ),
    )
