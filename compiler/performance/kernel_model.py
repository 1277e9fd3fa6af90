"""Everything about a kernel's cost that does not depend on a launch."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.memory_accesses import PointerAccess, find_accesses
from tritonkit.compiler.analysis.pointer_provenance import compute_pointer_origins, get_access_origins
from tritonkit.compiler.analysis.synchronization import is_polling_op
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.compat.targets import RESERVED_SHARED_BYTES, Target
from tritonkit.compiler.ir.locations import SourceLine
from tritonkit.compiler.ir.nodes import Block, Module, Op
from tritonkit.compiler.ir.ops import OpView, Trait
from tritonkit.compiler.ir.types import Kind
from tritonkit.compiler.isa.costs import Costs, Unit
from tritonkit.compiler.isa.machine_code import compute_costs
from tritonkit.compiler.performance.accesses import AccessSite
from tritonkit.compiler.performance.counts import Counts
from tritonkit.compiler.performance.instructions import InstructionMix, count_instructions
from tritonkit.compiler.performance.latency import LoadLatency, find_load_latencies
from tritonkit.compiler.performance.slicing import find_enclosing_block, is_polling_loop, list_blocks
from tritonkit.compiler.runtime.occupancy import get_max_blocks_per_sm

DOT_OPS = ("tt.dot", "tt.dot_scaled", "ttng.warp_group_dot", "ttng.tc_gen5_mma", "ttng.tc_gen5_mma_scaled")
_FLOAT_OPS = re.compile(r"arith\.(add|sub|mul|div|rem|neg|(max|min)(num|imum))f|math\.|tt\.(precise_|extern_|clampf)")
_FLOAT64_TENSOR_COST = 16  # Relative to fp16. For other types the cost is proportional to the width.
_ADDRESS_INSTRUCTION_WEIGHT = 0.25  # LLVM and ptxas fold most address arithmetic into immediates, or hoist it.
_BARRIER_CYCLES, _SHUFFLE_CYCLES, _MAX_DEPENDENT_SHUFFLES = 30, 25, 5
_WGMMA_ROWS, _WAVEFRONT_BYTES = 64, 128


class Occupancy(NamedTuple):
    programs_per_sm: int
    limiter: str


class Spill(NamedTuple):
    """The spill instructions of one source line, in the machine-code loop at `loop_line` or outside loops."""

    line: SourceLine | None
    loop_line: SourceLine | None
    is_in_loop: bool


def get_dot_flops(op: Op) -> int:
    a, _, accumulator = op.operands[:3]
    return 2 * accumulator.type.element_count * a.type.shape[-1]


def get_tensor_cost(bits: int) -> float:
    """Return the time of a tensor-core FLOP on operands of `bits`, relative to fp16."""
    return _FLOAT64_TENSOR_COST if bits == 64 else bits / 16


def is_scalar_dot(module: Module, op: Op) -> bool:
    """Return whether `op` is a dot that Triton lowers to scalar multiply-adds."""
    return op.name == "tt.dot" and "#ttg.blocked" in module.resolve_alias(op.result.type.encoding)


def _count_operand_wavefronts(module: Module, op: Op) -> float:
    """Return the wavefronts in which the WGMMA instructions of `op` read their operands from shared memory.

    Each instruction reads 64 rows of `a`, unless that is in registers, and the columns of `b` that it computes.
    """
    if op.name != "ttng.warp_group_dot":
        return 0
    a, b, accumulator = (value.type for value in op.operands[:3])
    shape = re.search(r"instrShape = \[\d+, (\d+)", module.resolve_alias(accumulator.encoding))
    column_count = int(shape[1]) if shape else accumulator.shape[-1]
    reads_per_product = (a.kind is Kind.MEMDESC) / column_count + 1 / _WGMMA_ROWS
    return get_dot_flops(op) / 2 * reads_per_product * b.element.itemsize / _WAVEFRONT_BYTES


def _count_flops(op: Op) -> int:
    if op.name in DOT_OPS:
        return get_dot_flops(op)
    if not _FLOAT_OPS.match(op.name) or op.result.type.element.kind is not Kind.FLOAT:
        return 0
    outer = next(op.iter_ancestors())
    shaped = op.result if outer.has_trait(Trait.CONTAINER) else outer.operands[0]  # A combine function has scalars.
    return shaped.type.element_count * (2 if op.name == "math.fma" else 1)


def _compute_occupancy(costs: Costs, target: Target, warp_count: int) -> Occupancy:
    reserved_bytes = 0 if target.is_amd else RESERVED_SHARED_BYTES
    limits = {
        "threads": target.threads_per_sm // (warp_count * target.warp_size),
        "program slots": get_max_blocks_per_sm(target),
        "shared memory": (target.shared_bytes + reserved_bytes) // max(costs.shared_bytes + reserved_bytes, 1),
        "registers": costs.occupancy,  # This includes other limits, so it is the limiter only if it is the lowest.
    }
    limiter = min(limits, key=limits.__getitem__)
    return Occupancy(max(limits[limiter], 1), limiter)


def _count_spill_bytes(costs: Costs) -> Counter[Spill]:
    """Return the bytes that one thread spills or reloads in one pass over each part of the machine code."""
    straight_code = list((Counter(costs.instructions) - Counter(costs.loop_instructions)).elements())
    parts = [(straight_code, None, False), *((loop.instructions, loop.line, True) for loop in costs.loops)]
    byte_counts = Counter[Spill]()
    for instructions, loop_line, is_in_loop in parts:
        for instruction in instructions:
            if instruction.is_spill and instruction.unit is Unit.GLOBAL:
                bits, words = re.search(r"[.b](64|96|128)\b", instruction.name), re.search(r"x(\d)$", instruction.name)
                size = int(bits[1]) // 8 if bits else 4 * int(words[1]) if words else 4
                byte_counts[Spill(instruction.line, loop_line, is_in_loop)] += size
    return byte_counts


class KernelModel:
    """The static costs of `kernel` on `target`."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target, self.module = kernel, target, kernel.module
        self.flow, self.ops, self.blocks = Flow(self.module), list(self.module.top.walk()), list_blocks(self.module)
        block_indices = {block: index for index, block in enumerate(self.blocks)}
        self.block_indices = {
            op: block_indices[block] for op in self.ops if (block := find_enclosing_block(op)) in block_indices
        }
        self.lines = {op: kernel.get_source_line(op) for op in self.block_indices}
        self.definition_line = kernel.get_source_line(self.module.kernel)
        self.costs = compute_costs(kernel, kernel.compiled)
        self.warp_count: int = self.module.top.get_integer("ttg.total-num-warps", kernel.compiled.metadata.num_warps)
        self.cluster_size: int = kernel.compiled.metadata.num_ctas
        self.occupancy = _compute_occupancy(self.costs, target, self.warp_count)
        self.spill_bytes = _count_spill_bytes(self.costs)

        mixes = count_instructions(kernel, target)
        self.sites = dict(self._find_sites(mixes))
        self.latencies = {
            op: latency._replace(round_trips=latency.round_trips / unroll_factor)
            for block in self.blocks
            for unroll_factor in [self._get_load_unroll_factor(block, mixes)]
            for op, latency in find_load_latencies(self.flow, block, mixes)
        }
        address_operands = [
            value for site in self.sites.values() for value in OpView(site.access.op).get_values("pointer", "mask")
        ]
        self._address_values = self.flow.find_data_dependencies(address_operands)
        self.op_counts = {op: self._count_op(op, mixes[op]) for op in self.block_indices}

    def _find_sites(self, mixes: dict[Op, InstructionMix]) -> Iterator[tuple[Op, AccessSite]]:
        accesses, origins = find_accesses(self.module), compute_pointer_origins(self.flow)
        types = {access.op: access.pointer.type for access in accesses if isinstance(access, PointerAccess)}
        layouts = self.kernel.compute_layouts(self.module, [type for type in types.values() if type.shape])
        for access in accesses:
            op = access.op
            yield (
                op,
                AccessSite(
                    access,
                    layouts.get(types[op]) if op in types else None,
                    mixes[op].global_accesses,
                    self.module.get_warp_count(op),
                    self.target.warp_size,
                    get_access_origins(self.flow, origins, access) or frozenset(),
                ),
            )

    def _get_load_unroll_factor(self, block: Block, mixes: dict[Op, InstructionMix]) -> int:
        """Return how many iterations of the loop body `block` issue their loads together in the machine code."""
        loop, sites = block.parent, [self.sites[op] for op in block.ops if op in self.sites]
        if not loop.has_trait(Trait.FOR) or not sites or not all(site.is_load for site in sites):
            return 1
        if any(mixes[op].barriers or op.has_trait(Trait.CONTAINER) for op in block.ops[:-1]):  # Not the yield.
            return 1
        unrolled_counts = (
            sum(instruction.unit is Unit.GLOBAL and not instruction.is_spill for instruction in compiled.instructions)
            for compiled in self.costs.loops
            if compiled.line == self.lines[loop]
        )
        return max(max(unrolled_counts, default=1) // max(sum(site.instruction_count for site in sites), 1), 1)

    def _count_op(self, op: Op, mix: InstructionMix) -> Counts:
        """Return the counts of one execution of `op`, except those that depend on global addresses."""
        warp_count = self.module.get_warp_count(op) * self.cluster_size
        is_data = op.name.startswith("arith.") and self._address_values.isdisjoint(op.results)
        instructions = mix.integer * (1 if is_data else _ADDRESS_INSTRUCTION_WEIGHT) + mix.other + mix.shuffles
        uses_tensor_cores = op.name in DOT_OPS and not is_scalar_dot(self.module, op)
        flops, latency = _count_flops(op), self.latencies.get(op, LoadLatency(0, 0, False))
        sync_cycles = mix.barriers * _BARRIER_CYCLES + min(mix.shuffles, _MAX_DEPENDENT_SHUFFLES) * _SHUFFLE_CYCLES
        operand_wavefronts = _count_operand_wavefronts(self.module, op)
        return Counts(
            shared_wavefronts=mix.shared_wavefronts * self.cluster_size + operand_wavefronts,
            min_shared_wavefronts=mix.min_shared_wavefronts * self.cluster_size + operand_wavefronts,
            layout_conversions=op.has_trait(Trait.LAYOUT_ONLY) and bool(mix.shared_wavefronts or mix.shuffles),
            flops=flops,
            tensor_flops=flops * get_tensor_cost(op.operands[0].type.element.bits) if uses_tensor_cores else 0,
            instructions=(instructions + mix.global_accesses) * warp_count,
            special_instructions=mix.special * warp_count,
            float64_instructions=0 if uses_tensor_cores else mix.float64 * warp_count,
            float32_replacements=0 if uses_tensor_cores else mix.float32_replacements * warp_count,
            sync_cycles=sync_cycles * self.cluster_size,
            round_trips=latency.round_trips * self.cluster_size,
            prefetch_trips=latency.prefetch_trips * self.cluster_size,
        )

    @functools.cached_property
    def recurrent_ops(self) -> set[Op]:
        """The ops of loops that store a function of their floating-point state, as a scan does.

        Such a loop cannot be split among programs, unlike one that only accumulates.
        """

        def is_recurrent(loop: Op) -> bool:
            stores = [op for op in loop.walk() if op in self.sites and not self.sites[op].is_load]
            inputs = self.flow.find_data_dependencies(value for op in stores for value in op.operands)
            return any(value in inputs and value.type.element.kind is Kind.FLOAT for value in loop.get_body(-1).args)

        loops = {block.parent for block in self.blocks if block.parent.has_trait(Trait.LOOP)}
        return {op for loop in loops if is_recurrent(loop) for op in loop.walk()}

    def find_dynamic_schedule(self) -> Op | None:
        """Return a loop that takes its work from an atomic counter, so that one program's share is unknown."""
        loops = (block.parent for block in self.blocks if is_polling_loop(self.flow, block.parent))
        tensor_sites = {op for op, site in self.sites.items() if any(value.type.shape for value in op.operands)}
        return next(
            (loop for loop in loops if any(op in tensor_sites and not is_polling_op(op) for op in loop.walk())), None
        )
