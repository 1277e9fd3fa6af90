"""The GSan pass for the GPU: a bounds probe before each global access, and shadow probes after each that may race."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import NamedTuple

from tritonkit.compiler.analysis.memory_accesses import AccessKind, PointerAccess, TileAccess
from tritonkit.compiler.analysis.partitions import find_partition
from tritonkit.compiler.analysis.spin_loops import PollKind, emit_changed_memory
from tritonkit.compiler.analysis.synchronization import find_enclosing_spin_loop
from tritonkit.compiler.gsan import barrier_clocks, spin_timeout, tiles
from tritonkit.compiler.gsan.alignment import get_required_alignment
from tritonkit.compiler.gsan.checks.interface import Condition, ModuleCopy, ValueTest
from tritonkit.compiler.gsan.checks.registry import emit_conditions
from tritonkit.compiler.gsan.checks.values.used_elements import emit_used_mask
from tritonkit.compiler.gsan.gpu import critical_sections, versioning
from tritonkit.compiler.gsan.gpu.contraction import find_ops_inside_contractions, sink_products
from tritonkit.compiler.gsan.gpu.deferred_reports import defer_reports
from tritonkit.compiler.gsan.gpu.inlining import request_inlining
from tritonkit.compiler.gsan.gpu.live_ranges import shorten_live_ranges
from tritonkit.compiler.gsan.gpu.order_keys import OrderKeys
from tritonkit.compiler.gsan.gpu.probes import bounds, cell, poison, snapshot, sync_log, thread
from tritonkit.compiler.gsan.gpu.probes.common import Probe
from tritonkit.compiler.gsan.gpu.probes.condition import build_condition_probe
from tritonkit.compiler.gsan.gpu.probes.granules import ShadowUpdate, count_granules
from tritonkit.compiler.gsan.gpu.probes.outlining import outline_probes
from tritonkit.compiler.gsan.gpu.probes.program_index import hoist_program_index
from tritonkit.compiler.gsan.gpu.probes.shadow import build_shadow_probe
from tritonkit.compiler.gsan.gpu.variant_cache import ParameterKey
from tritonkit.compiler.gsan.kernel_info import KernelInfo, Site
from tritonkit.compiler.gsan.overflow.widening import AddressWidener
from tritonkit.compiler.gsan.partition_overlaps import get_partition_sites
from tritonkit.compiler.gsan.plan import InstrumentationPlan
from tritonkit.compiler.gsan.poison import get_check_width
from tritonkit.compiler.gsan.warp_granules import split_granule
from tritonkit.compiler.gsan.widths import VECTOR_BYTES, AccessWidths
from tritonkit.compiler.happens_before.release_acquire import RecordKind
from tritonkit.compiler.ir.builder import Builder, refresh_signature, replace_uses
from tritonkit.compiler.ir.layout import SCALAR, Layout
from tritonkit.compiler.ir.nodes import Block, Module, Op, Value
from tritonkit.compiler.ir.ops import MemoryOp, Trait, WhileOp
from tritonkit.compiler.ir.types import I1, I32, I64, Kind, Type, get_integer_type, get_tensor_type

_MAX_IN_FLIGHT = 8  # Vectors or cells that one probe processes at once.
_MAX_SHADOW_ATOMICS = 16  # In flight in one probe. Each takes two registers.
_MAX_REDUCED_VECTORS = 16  # Of one probe whose granules span several lanes.
_MAX_POISON_BYTES = 64  # That one probe reads.
_MIN_VERSIONED_VECTORS = 2  # Per thread. The probe of fewer is as cheap as the test of a tile.
_MAX_INLINED_PROBES = 100  # Counted in copies. ptxas takes about a second for this many.


class InstrumentedKernel(NamedTuple):
    module: Module
    parameter_keys: list[ParameterKey]  # One for each appended parameter.


class _AddressVectors(NamedTuple):
    """A tensor of addresses. Each thread holds aligned runs of `vector_size` addresses, `itemsize` bytes apart."""

    addresses: Value
    layout: Layout
    vector_size: int
    itemsize: int


class _InstrumentationPass:
    def __init__(self, kernel_info: KernelInfo, plan: InstrumentationPlan) -> None:
        self.kernel_info, self.plan, self.module = kernel_info, plan, kernel_info.module
        self.widths = AccessWidths(kernel_info)
        self.descriptors = tiles.DescriptorResolver(kernel_info.flow, self.emit_parameter_load)
        self.parameter_keys: list[ParameterKey] = []
        self.original_parameter_count = len(self.module.kernel.get_body().args)
        self.cta_count = self.module.top.get_integer("ttg.num-ctas")
        self.cell_updates = {
            site_index: ShadowUpdate(shadow_index, shadow, entry)
            for shadow_index, shadow in enumerate(plan.shadows)
            for site_index, entry in shadow.alias_group.entries
        }
        self.thread_cell_updates = {
            race_site.site_index: (
                ShadowUpdate(shadow_index, shadow, race_site.entry),
                race_site.skipped_thread_bits,
            )
            for shadow_index, shadow in enumerate(plan.shadows)
            for race_site in shadow.thread_race_sites
        }
        self.distinct_thread_count = barrier_clocks.count_distinguished_threads(kernel_info) if plan.shadows else 0
        self.widener, self.level_counts = AddressWidener(kernel_info.flow), dict(plan.level_counts)
        self.clocks: dict[Op, Value] = {}
        sync_sites = [kernel_info.sites[index] for index in kernel_info.sync_sites]
        self.simple_spin_loops = {site.index: critical_sections.find_simple_spin_loop(site) for site in sync_sites}
        self.vacuous_releases = {
            site.index
            for site in sync_sites
            if critical_sections.has_nothing_to_release(kernel_info, site, self.cell_updates)
        }
        self.order_keys = OrderKeys(kernel_info)
        self.release_ops: set[Op] = set()  # Those outside spin loops.
        self.ops_inside_contractions = find_ops_inside_contractions(kernel_info.flow)
        self.versioned_accesses: list[versioning.VersionedAccess] = []
        self.poison_gates: dict[Block, Value] = {}  # By the entry block of a partition or a function.
        self.layouts: dict[Type, Layout] = {}
        self.probe_ops: list[Op] = []
        self.capture_ops: list[Op] = []  # The first probe of each value test.
        self.deferrable_ops: list[Op] = []  # The probes that log an access or an acquire.
        self.probe_copy_count = 0  # Triton repeats a probe for every `Probe.element_count` elements of a thread.

    def get_parameter_name(self, name: str, owner_index: int) -> str:
        """Return the PTX name of an appended parameter, which is allocated on first use."""
        if (name, owner_index) not in self.parameter_keys:
            self.parameter_keys.append((name, owner_index))
        index = self.original_parameter_count + self.parameter_keys.index((name, owner_index))
        return f"{self.kernel_info.kernel.name}_param_{index}"

    def emit_parameter_load(self, builder: Builder, argument_index: int, type: Type) -> Value:
        """Load a kernel argument, or the base address of a descriptor argument."""
        if self.module.kernel.get_body().args[argument_index].type.kind is Kind.DESCRIPTOR:
            name = self.get_parameter_name("start", argument_index)
        else:
            name = f"{self.kernel_info.kernel.name}_param_{argument_index}"
        return builder.inline_asm(f"ld.param.u{type.bits} $0, [{name}];", "=l" if type == I64 else "=r", [], type)

    def create_probe(self, site: Site, vectors: _AddressVectors, max_vector_count: int, is_masked: bool) -> Probe:
        vector_count = max(min(vectors.layout.elements_per_thread // vectors.vector_size, max_vector_count), 1)
        self.probe_copy_count += max(vectors.layout.elements_per_thread // (vector_count * vectors.vector_size), 1)
        return Probe(
            site_index=site.index,
            vector_count=vector_count,
            vector_size=vectors.vector_size,
            itemsize=vectors.itemsize,
            is_masked=is_masked,
            replica_bits=vectors.layout.replica_bits & (32 * self.module.get_warp_count(site.access.op) - 1),
            is_clustered=self.cta_count > 1,
            get_parameter_name=self.get_parameter_name,
        )

    def emit_bounds_check(self, builder: Builder, site: Site, vectors: _AddressVectors, mask: Value | None) -> Value:
        """Return the status of each address: `bounds.SUPPRESSED`, `bounds.OUTSIDE` or `bounds.INSIDE`."""
        max_vector_count, origins = (1, ()) if site.has_unknown_provenance else (_MAX_IN_FLIGHT, site.origins)
        probe = self.create_probe(site, vectors, max_vector_count, is_masked=mask is not None)
        operands = [vectors.addresses, *([builder.cast("arith.extui", mask, I32)] if mask else [])]
        views = [bounds.View(origin, self.level_counts.get(origin, 0)) for origin in origins]
        is_pointer, alignment = isinstance(site.access, PointerAccess), 1
        if is_pointer and site.index in self.plan.alignment_sites:
            alignment = get_required_alignment(self.kernel_info, self.widths, site)
        is_store = is_pointer and site.access.kind is not AccessKind.LOAD
        ptx = bounds.build_bounds_probe(probe, views, alignment, is_store=is_store)
        return self.emit_probe(builder, probe, ptx, operands, [])

    def emit_condition_report(self, site_index: int, condition: Condition) -> None:
        builder, is_violated = condition.builder, condition.is_violated
        thread_count = 32 * self.module.get_warp_count(builder.block.ops[-1])
        self.probe_copy_count += max(is_violated.type.element_count // thread_count, 1)
        replica_bits = 0 if is_violated.type.shape else thread_count - 1
        probe = Probe(site_index, 1, 1, 1, True, replica_bits, self.cta_count > 1, self.get_parameter_name)
        operands = [builder.splat_like(condition.payload, is_violated), builder.cast("arith.extui", is_violated, I32)]
        self.emit_probe(builder, probe, build_condition_probe(probe, may_trap=condition.may_trap), operands, [])

    def emit_element_addresses(self, builder: Builder, value: Value) -> Value:
        """Return `value` or, if it is the pointer of an access, its addresses computed from each vector's first.

        An access needs only the first. The compilers would compute the others before any branch around a probe.
        """
        for site in self.kernel_info.sites:
            if isinstance(site.access, PointerAccess) and site.access.pointer is value:
                itemsize = site.access.element_type.itemsize
                return snapshot.emit_addresses(builder, value, self.widths.site_bytes[site.index] // itemsize, itemsize)
        return value

    def emit_value_test(self, site_index: int, test: ValueTest) -> None:
        type = test.tested.type
        if type.shape and (key := type.with_element(I32)) not in self.layouts:
            self.layouts |= self.kernel_info.kernel.compute_layouts(self.module, [key])
        element_count = self.layouts.get(type.with_element(I32), SCALAR).elements_per_thread
        operands = [self.emit_element_addresses(test.builder, operand) for operand in test.operands]
        capture_size = min(element_count, snapshot.MAX_CAPTURED_ELEMENTS)
        probe = Probe(site_index, 1, capture_size, 1, False, 0, self.cta_count > 1, self.get_parameter_name)
        flags = snapshot.emit_capture(probe, test._replace(operands=operands))
        self.capture_ops += filter(None, [flags.producer])
        if test.tracing.is_reported:
            self.probe_copy_count += 1
            commit = snapshot.emit_commit(replace(probe, vector_count=element_count // capture_size), test, flags)
            self.probe_ops.append(commit)

    def emit_probe(
        self,
        builder: Builder,
        probe: Probe,
        ptx: str,
        operands: list[Value],
        clocks: list[Value],
        *sync_operands: Value | None,
    ) -> Value:
        """Insert `ptx`, with the operands in the order that `Probe` documents, and return its result."""
        operands = [*operands, *(builder.splat_like(clock, operands[0]) for clock in clocks)]
        operands += filter(None, sync_operands)
        result_type = operands[0].type.with_element(I32)
        result = builder.inline_asm(ptx, probe.constraints, operands, result_type, probe.element_count)
        assert result.producer
        self.probe_ops.append(result.producer)
        return result

    def create_granule_probe(
        self,
        builder: Builder,
        site: Site,
        update: ShadowUpdate,
        vectors: _AddressVectors,
        mask: Value,
        stored: Value | None,
    ) -> tuple[Probe, list[Value]]:
        """Return a probe for `update`, and its address, mask and stored-value operands."""
        atomic_count = 1 + len(update.shadow.side_words)
        granule_count = min(_MAX_IN_FLIGHT, 1 << (_MAX_SHADOW_ATOMICS // atomic_count).bit_length() - 1)
        max_vector_count = granule_count * update.granule_bytes // (vectors.vector_size * vectors.itemsize)
        probe = self.create_probe(site, vectors, min(max_vector_count, _MAX_REDUCED_VECTORS), is_masked=True)
        operands = [vectors.addresses, builder.cast("arith.extui", mask, I32)]
        if not stored:
            return probe, operands
        cast = "tt.ptr_to_int" if stored.type.has_pointers else "tt.bitcast"
        words = builder.cast(cast, stored, get_integer_type(stored.type.element.bits))
        if update.is_segmented:  # The end of a row may lie inside a segment.
            words = builder.select(mask, words, 0)
        # Triton packs narrow elements into 32-bit registers, which requires a vector of at least 4 bytes.
        operands.append(words if probe.vector_bytes >= 4 else builder.cast("arith.extui", words, I32))
        operand_bytes = max(vectors.itemsize, 4) if probe.vector_bytes >= 4 else vectors.itemsize
        operand_count = probe.element_count * vectors.itemsize // operand_bytes
        return replace(probe, stored_operand_bytes=operand_bytes, stored_operand_count=operand_count), operands

    def emit_shadow_updates(
        self, builder: Builder, site: Site, vectors: _AddressVectors, mask: Value, stored: Value | None
    ) -> None:
        """Record the access of `site` in the shadow cells and the thread cells that it has."""
        program_update = self.cell_updates.get(site.index)
        thread_update, skipped_thread_bits = self.thread_cell_updates.get(site.index, (None, 0))
        granule_bytes = max((update.granule_bytes for update in (program_update, thread_update) if update), default=0)
        if granule_bytes > vectors.vector_size * vectors.itemsize:
            split = split_granule(vectors.layout, granule_bytes // vectors.itemsize)
            vectors = vectors._replace(vector_size=split.vector_size)
            program_update = program_update and replace(program_update, granule_lanes=split.lanes)
            thread_update = thread_update and replace(thread_update, granule_lanes=split.lanes)
        if program_update and self.kernel_info.sync_sites:
            self.emit_access_record(builder, site, program_update, vectors, mask, stored)
            program_update = None
        if not (updates := [update for update in (program_update, thread_update) if update]):
            return
        stored = stored if any(update.needs_value for update in updates) else None
        probe, operands = self.create_granule_probe(builder, site, updates[0], vectors, mask, stored)
        clocks = [self.clocks[site.access.op]] if thread_update and self.clocks else []
        probe = replace(probe, clock_count=len(clocks))
        is_partitioned = site.index in self.plan.partitioned_sites
        partition_sites = get_partition_sites(self.kernel_info, site.index) if is_partitioned else None
        cell_updates = [cell.build_cell_update(probe, program_update, partition_sites)] if program_update else []
        if thread_update:
            probe = replace(probe, replica_bits=skipped_thread_bits)
            cell_updates.append(thread.build_thread_cell_update(probe, thread_update, skipped_thread_bits))
        self.emit_probe(builder, probe, build_shadow_probe(probe, cell_updates), operands, clocks)

    def emit_access_record(
        self,
        builder: Builder,
        site: Site,
        update: ShadowUpdate,
        vectors: _AddressVectors,
        mask: Value,
        stored: Value | None,
    ) -> None:
        stored = stored if update.needs_value else None
        probe, operands = self.create_granule_probe(builder, site, update, vectors, mask, stored)
        probe = replace(probe, clock_count=1)
        # Thread 0 issues a TMA transfer, whichever threads run its probe.
        thread_count = self.distinct_thread_count if isinstance(site.access, PointerAccess) else 0
        clock = self.clocks[site.access.op]
        inputs, constraints = [*operands, builder.splat_like(clock, operands[0])], probe.constraints.replace("=r", "=l")
        addresses, old_entries = (
            builder.inline_asm(ptx, constraints, inputs, operands[0].type, probe.element_count)
            for ptx in (
                sync_log.build_granule_address_probe(probe, update),
                sync_log.build_sum_update_probe(probe, update, thread_count),
            )
        )
        granule_count = count_granules(probe, update)
        logger = replace(probe, vector_count=granule_count, vector_size=probe.element_count // granule_count)
        logger = replace(logger, is_masked=False, stored_operand_bytes=0, stored_operand_count=0, has_ticket=True)
        ptx = sync_log.build_access_record_probe(logger, update, thread_count, has_hash=bool(stored))
        self.emit_probe(builder, logger, ptx, [addresses], [clock], old_entries)
        self.deferrable_ops.append(self.probe_ops[-1])

    def emit_poison_gate(self, site: Site) -> Value | None:
        """Return whether the gate is open, if `site` may read poison. See poison_search.py."""
        if site.index not in self.plan.poison_sites:
            return None
        op = site.access.op
        entry = find_partition(op, self.module) or [op, *op.iter_ancestors()][-2].get_body()
        if entry not in self.poison_gates:
            builder, ptx = Builder(entry.ops[0]), poison.build_gate_load(self.get_parameter_name("poison_gate", 0))
            self.poison_gates[entry] = builder.compare("ne", builder.inline_asm(ptx, "=l", [], I64), 0)
        return self.poison_gates[entry]

    def emit_poison_check(self, builder: Builder, site: Site, vectors: _AddressVectors, mask: Value) -> None:
        vector_count = min(_MAX_POISON_BYTES // (vectors.vector_size * vectors.itemsize), _MAX_IN_FLIGHT)
        probe = self.create_probe(site, vectors, vector_count, is_masked=True)
        operands = [vectors.addresses, builder.cast("arith.extui", mask, I32)]
        self.emit_probe(builder, probe, poison.build_poison_probe(probe), operands, [])

    def emit_sync_record(
        self,
        builder: Builder,
        site: Site,
        vectors: _AddressVectors,
        mask: Value,
        kind: RecordKind,
        order_key: Value | None = None,
        ticket: Value | None = None,
        clock: Value | None = None,
    ) -> None:
        """Log a release or an acquire. Without a `ticket`, it is a release that is logged before its op."""
        loop = find_enclosing_spin_loop(op := site.access.op)
        clocks = [clock or self.clocks[op], self.clocks[loop or op]]
        probe = self.create_probe(site, vectors._replace(vector_size=1), 1, is_masked=True)
        probe = replace(probe, clock_count=len(clocks), has_order_key=bool(order_key), has_ticket=bool(ticket))
        mask = builder.and_optional(mask, op.result if op.name == "tt.atomic_poll" and MemoryOp(op).timeout else None)
        operands = [vectors.addresses, builder.cast("arith.extui", mask, I32)]
        ptx = sync_log.build_sync_record_probe(probe, kind, self.distinct_thread_count, is_polled=bool(loop))
        self.emit_probe(builder, probe, ptx, operands, clocks, order_key, ticket)

    def emit_ticket(
        self, builder: Builder, site: Site, vectors: _AddressVectors, mask: Value, kind: RecordKind
    ) -> Value:
        """Return the ticket of a release, taken before its op, or the ticket count of an acquire, read after it."""
        probe = self.create_probe(site, vectors._replace(vector_size=1), 1, is_masked=True)
        ptx, operands = sync_log.build_ticket_probe(probe, kind), [builder.cast("arith.extui", mask, I32)]
        return builder.inline_asm(ptx, "=l,r", operands, mask.type.with_element(I64))

    def emit_acquire_record(
        self, builder: Builder, site: Site, vectors: _AddressVectors, mask: Value, order_key: Value | None
    ) -> None:
        """Log an acquire. Only the last attempt of a spin loop counts, so the others are skipped where possible."""
        clock = self.clocks[site.access.op]
        if loop := self.simple_spin_loops.get(site.index):
            builder = Builder(loop.get_body().ops[-1])
            is_last_attempt = builder.arith("xori", WhileOp(loop).condition, 1)
            mask = builder.arith("andi", mask, builder.splat_like(is_last_attempt, mask))
        ticket = self.emit_ticket(builder, site, vectors, mask, RecordKind.ACQUIRE)
        if loop:
            operands = [vectors.addresses, mask, clock, ticket, *filter(None, [order_key])]
            addresses, mask, clock, ticket, *keys = critical_sections.export_values(loop.get_body(), operands)
            order_key = next(iter(keys), None)
            builder, vectors = Builder(loop, after=True), vectors._replace(addresses=addresses)
        self.emit_sync_record(builder, site, vectors, mask, RecordKind.ACQUIRE, order_key, ticket, clock)
        self.deferrable_ops.append(self.probe_ops[-1])

    def instrument_pointer_access(self, site: Site, access: PointerAccess, copy: ModuleCopy) -> None:
        index, itemsize = site.index, access.element_type.itemsize
        sync_kinds = self.kernel_info.sync_sites.get(index, ()) if self.plan.shadows else ()
        updates_shadow = index in self.cell_updates or index in self.thread_cell_updates
        needs_bounds_only = not (sync_kinds or updates_shadow or index in self.plan.poison_sites)
        if index in self.plan.in_bounds_sites and needs_bounds_only:
            return
        poison_gate = self.emit_poison_gate(site)
        vector_count = self.widths.get_layout(access).elements_per_thread * itemsize // self.widths.site_bytes[index]
        may_skip = vector_count >= _MIN_VERSIONED_VECTORS and not (sync_kinds or updates_shadow)
        if may_skip and self.can_skip_probes(site) and (may_fail := self.emit_probe_condition(site, access, copy)):
            is_safe = Builder(access.op).arith("xori", may_fail, 1)
            self.versioned_accesses.append(versioning.VersionedAccess(access.op, access.op.clone(), is_safe))
        if index in self.plan.widened_sites:
            addresses = self.widener.emit_marked_addresses(access.op, access.pointer)
        else:
            addresses = Builder(access.op).cast("tt.ptr_to_int", access.pointer, I64)
        before = Builder(access.op)
        vector_size = self.widths.site_bytes[index] // itemsize
        vectors = _AddressVectors(addresses, self.widths.get_layout(access), vector_size, itemsize)
        if index in self.plan.in_bounds_sites:
            active = access.mask or before.constant(1, addresses.type.with_element(I1))
        else:
            statuses = self.emit_bounds_check(before, site, vectors, access.mask)
            self.suppress_access(before, access, vectors, before.compare("ne", statuses, bounds.SUPPRESSED))
            if needs_bounds_only:
                return
            active = before.compare("eq", statuses, bounds.INSIDE)
        if poison_gate:
            gated = before.emit_if(poison_gate)
            self.emit_poison_check(gated, site, vectors, emit_used_mask(gated, copy, index, active) or active)
        releases = RecordKind.RELEASE in sync_kinds and index not in self.vacuous_releases
        is_conditional_release, ticket = releases and index in self.kernel_info.conditional_releases, None
        if releases and not find_enclosing_spin_loop(access.op):
            self.release_ops.add(access.op)
        if is_conditional_release or access.op in self.release_ops:
            ticket = self.emit_ticket(before, site, vectors, active, RecordKind.RELEASE)
        elif releases:
            self.emit_sync_record(before, site, vectors, active, RecordKind.RELEASE)
        after = Builder(access.op, after=True)
        order_key = self.order_keys.emit_key(after, access.op) if sync_kinds else None
        if RecordKind.ACQUIRE in sync_kinds:
            self.emit_acquire_record(after, site, vectors, active, order_key)
        if ticket and not is_conditional_release:
            self.emit_sync_record(after, site, vectors, active, RecordKind.RELEASE, order_key, ticket)
        records_changes_only = updates_shadow and site.poll_kind is PollKind.RETRIED_UPDATE
        if is_conditional_release or records_changes_only:
            changed = after.and_optional(active, emit_changed_memory(after, access.op))
            if is_conditional_release:
                self.emit_sync_record(after, site, vectors, changed, RecordKind.RELEASE, order_key, ticket)
            if records_changes_only:
                active = changed
        self.emit_shadow_updates(after, site, vectors, active, access.stored_value)

    def can_skip_probes(self, site: Site) -> bool:
        """Return whether a branch may skip the probes of `site`, and one range of addresses decides its bounds."""
        op, origin = site.access.op, site.origins[0]
        if op.has_trait(Trait.ATOMIC) or op in self.ops_inside_contractions or find_enclosing_spin_loop(op):
            return False
        is_dense = len(site.origins) == 1 and not site.has_unknown_provenance and origin not in self.level_counts
        has_other_tests = site.index in (*self.plan.widened_sites, *self.plan.alignment_sites)
        return site.index in self.plan.in_bounds_sites or (is_dense and not has_other_tests)

    def emit_probe_condition(self, site: Site, access: PointerAccess, copy: ModuleCopy) -> Value | None:
        """Return a scalar that is false only if the bounds and poison probes of `access` would find nothing."""
        poison_gate, addresses = self.emit_poison_gate(site), None
        if site.index not in self.plan.in_bounds_sites and not (
            addresses := copy.tile_ranges.emit_range(access.pointer)
        ):
            return None
        builder = Builder(access.op)
        may_fail = poison_gate or builder.constant(0, I1)
        if addresses:
            names = (self.get_parameter_name(name, site.origins[0]) for name in ("start", "end"))
            ends = [builder.inline_asm(f"ld.param.u64 $0, [{name}];", "=l", [], I64, pure=True) for name in names]
            is_inside = versioning.emit_containment_test(builder, addresses, access.element_type.itemsize, *ends)
            may_fail = builder.arith("ori", may_fail, builder.arith("xori", is_inside, 1))
        conjuncts = versioning.iter_scalar_conjuncts(access.mask) if access.mask else ()
        return functools.reduce(builder.and_optional, conjuncts, may_fail)

    def suppress_access(
        self, builder: Builder, access: PointerAccess, vectors: _AddressVectors, allowed: Value
    ) -> None:
        """Restrict `access` to the elements for which `allowed` is true."""
        assert allowed.producer
        if rank := len(allowed.type.shape):  # Without this hint, the new mask would make the access scalar.
            constancy = [
                vectors.vector_size if dim == vectors.layout.get_contiguous_registers()[0] else 1 for dim in range(rank)
            ]
            allowed.producer.attributes["tt.constancy"] = f"dense<{constancy}> : tensor<{rank}xi32>"
        if access.is_maskable:
            access.set_zero_default(builder)
            access.set_mask(allowed)
        else:
            self.redirect_access(builder, access, allowed)

    def redirect_access(self, builder: Builder, access: PointerAccess, allowed: Value) -> None:
        """Redirect an op that takes no mask to a scratch word wherever `allowed` is false.

        There it appears to succeed, so that a loop on an out-of-bounds lock cannot hang.
        """
        op, pointer = access.op, access.pointer
        scratch = builder.inline_asm(f"ld.param.u64 $0, [{self.get_parameter_name('scratch', 0)}];", "=l", [], I64)
        atomic = MemoryOp(op)
        atomic.pointer = builder.select(allowed, pointer, builder.cast("tt.int_to_ptr", scratch, pointer.type.element))
        expected = atomic.expected
        atomic.expected = builder.select(allowed, expected, 0)  # The word stays 0.
        if op.has_trait(Trait.COMPARE_AND_SWAP):
            atomic.value = builder.select(allowed, atomic.value, 0)
        if op.has_trait(Trait.COMPARE_AND_SWAP) and any(op.result in user.operands for user in self.module.top.walk()):
            replace_uses(self.module.top, op.result, Builder(op, after=True).select(allowed, op.result, expected))

    def instrument_tile_access(self, site: Site, access: TileAccess) -> None:
        descriptor_indices = self.descriptors.get_argument_positions(access.descriptor)
        is_in_bounds = set(descriptor_indices) <= set(self.plan.in_bounds_descriptors)
        if is_in_bounds and site.index not in self.cell_updates and site.index not in self.plan.poison_sites:
            return
        poison_gate = self.emit_poison_gate(site)
        geometry, itemsize = self.descriptors.emit_geometry(access), access.element_type.itemsize
        builder, active = Builder(access.op), access.mask
        if not is_in_bounds:
            first, last, is_nonempty = tiles.emit_address_range(builder, access, geometry)
            ends = [_AddressVectors(address, self.get_row_layout(access), 1, itemsize) for address in (first, last)]
            status = builder.arith("muli", *(self.emit_bounds_check(builder, site, end, is_nonempty) for end in ends))
            active = builder.compare("eq", status, bounds.INSIDE)  # A product is 1 if both are, and 0 if either is.
            if any(origin in self.level_counts for origin in site.origins):
                self.emit_tile_interior_check(builder, site, access, geometry, active)
            is_suppressed = builder.arith("andi", builder.compare("eq", status, bounds.SUPPRESSED), is_nonempty)
            tiles.suppress_transfer(builder, access, geometry, is_suppressed)
        if poison_gate:
            word_bytes = max(get_check_width(itemsize), itemsize)
            gated = builder.emit_if(poison_gate)
            vectors, mask, _ = self.emit_tile_addresses(gated, access, geometry, word_bytes, active)
            self.emit_poison_check(gated, site, vectors, mask)
        if update := self.cell_updates.get(site.index):
            with_value = update.needs_value and self.cta_count == 1  # A CTA of a cluster holds only part of the tile.
            operands = self.emit_tile_addresses(builder, access, geometry, update.granule_bytes, active, with_value)
            self.emit_shadow_updates(builder, site, *operands)

    def get_row_layout(self, access: TileAccess) -> Layout:
        """Return the layout of the row indices of a gather or scatter. Any other transfer has scalar coordinates."""
        rows = access.row_indices
        return self.kernel_info.kernel.compute_layouts(self.module, [rows.type])[rows.type] if rows else SCALAR

    def emit_tile_interior_check(
        self, builder: Builder, site: Site, access: TileAccess, geometry: tiles.DescriptorGeometry, active: Value
    ) -> None:
        """Check the first and last element of every 16 bytes of a tile whose ends lie in a non-contiguous view."""
        for use_last_element in (False, True):
            vectors, mask, _ = self.emit_tile_addresses(
                builder, access, geometry, VECTOR_BYTES, active, use_last_element=use_last_element
            )
            self.emit_bounds_check(builder, site, vectors._replace(itemsize=access.element_type.itemsize), mask)

    def emit_tile_addresses(
        self,
        builder: Builder,
        access: TileAccess,
        geometry: tiles.DescriptorGeometry,
        granule_bytes: int,
        active: Value | None,
        with_value: bool = False,
        use_last_element: bool = False,
    ) -> tuple[_AddressVectors, Value, Value | None]:
        """Return one address vector for each granule of a tile, their mask, and, if `with_value`, the stored value."""
        shape, itemsize = access.tile.type.shape, access.element_type.itemsize
        elements_per_granule = max(granule_bytes // itemsize, 1)
        vector_size = elements_per_granule if with_value else 1
        shape = (*shape[:-1], shape[-1] // elements_per_granule * vector_size)
        warp_count = self.module.get_warp_count(access.op)
        if access.row_indices:
            layout, encoding = tiles.build_rows_layout(shape, vector_size, self.get_row_layout(access), self.cta_count)
        else:
            layout, encoding = tiles.build_tile_layout(shape, vector_size, warp_count, self.cta_count)
        addresses, in_shape = tiles.emit_element_addresses(builder, access, geometry, shape, encoding, use_last_element)
        stored = None
        if with_value:
            stored_type = get_tensor_type(shape, access.tile.type.element, encoding)
            stored = builder.emit_value("ttg.local_load", [access.tile], stored_type)
        vectors = _AddressVectors(addresses, layout, vector_size, itemsize * elements_per_granule // vector_size)
        return (
            vectors,
            builder.and_optional(in_shape, active and tiles.expand_over_columns(builder, active, in_shape)),
            stored,
        )


def instrument_kernel(kernel_info: KernelInfo, plan: InstrumentationPlan) -> InstrumentedKernel:
    """Return a copy of the kernel's module that is instrumented according to `plan`."""
    module = kernel_info.kernel.read_module()
    original_ops = list(module.top.walk())
    gsan = _InstrumentationPass(KernelInfo(kernel_info.kernel, module, kernel_info.raw_pointer_positions), plan)
    if barrier_clocks.needs_barrier_clocks(kernel_info, [shadow.thread_race_sites for shadow in plan.shadows]):
        gsan.clocks = barrier_clocks.materialize_clocks(gsan.kernel_info)
    copy = ModuleCopy(kernel_info, original_ops, gsan.descriptors, is_compiled=True)
    for site_index, test in emit_conditions(plan.checked_ops, copy):
        if isinstance(test, ValueTest):
            gsan.emit_value_test(site_index, test)
        else:
            gsan.emit_condition_report(site_index, test)
    for site in gsan.kernel_info.sites:
        if isinstance(site.access, PointerAccess):
            gsan.instrument_pointer_access(site, site.access, copy)
        else:
            gsan.instrument_tile_access(site, site.access)
    for probe_op in gsan.deferrable_ops:
        critical_sections.defer_past_release(probe_op, gsan.release_ops)
    copy.apply_final_masks()
    copy.tile_ranges.replace_carried_tensors([access.original for access in gsan.versioned_accesses])
    for access in gsan.versioned_accesses:
        versioning.insert_branch(access)
    if not kernel_info.sync_sites:  # The records of a sync log have an order of their own.
        defer_reports(module, original_ops)
    shorten_live_ranges(gsan.capture_ops)
    sink_products(module, original_ops, {site.access.op for site in gsan.kernel_info.sites if site.access.mask})
    # Partitions have different register limits, so they cannot share a function.
    if gsan.probe_copy_count > _MAX_INLINED_PROBES and not module.has_partitions:
        outline_probes(module, gsan.probe_ops)
    spin_timeout.insert_spin_timeouts(gsan.kernel_info, gsan.get_parameter_name)
    hoist_program_index(module)
    request_inlining(kernel_info.kernel, module, original_ops)
    for _ in gsan.parameter_keys:
        module.kernel.get_body().add_arg(I64)
    refresh_signature(module.kernel)
    return InstrumentedKernel(module, gsan.parameter_keys)


def format_plan_key(kernel_info: KernelInfo, plan: InstrumentationPlan) -> str:
    """Return a key that determines the result of `instrument_kernel` for one kernel, in every process."""
    checked_ops = [(type(check).__name__, *fields) for check, *fields in plan.checked_ops]
    timeouts = spin_timeout.TIMEOUT_SECONDS, spin_timeout.PEER_TIMEOUT_SECONDS
    limits = *timeouts, _MAX_INLINED_PROBES
    return repr((sorted(kernel_info.raw_pointer_positions), plan._replace(checked_ops=()), checked_ops, limits))
