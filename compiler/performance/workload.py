"""The counts of one launch, by op."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tritonkit.compiler.compat.arguments import get_base_tensor
from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.executor.values import Array
from tritonkit.compiler.ir.locations import SourceLine
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.performance.accesses import AccessSite
from tritonkit.compiler.performance.counts import Counts, sum_counts
from tritonkit.compiler.performance.kernel_model import KernelModel
from tritonkit.compiler.performance.sampling import LaunchSampler, Sample


class Entry(NamedTuple):
    """The total counts of one op, or of the spills of one source line, over all programs."""

    op: Op | None
    line: SourceLine | None
    block: int
    counts: Counts
    site: AccessSite | None = None
    contiguous_bytes: int = 0
    is_prefetched: bool = False

    def replace_counts(self, **counts: float) -> Entry:
        return self._replace(counts=self.counts._replace(**counts))


class Argument(NamedTuple):
    """What is retained of a kernel parameter's value. It holds no reference to a tensor."""

    name: str
    value: float | None = None  # Of a scalar.
    span_bytes: float = math.inf  # From a tensor's first element to the end of its last.
    strides: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Workload:
    """The input of the time model. Advice is estimated by applying a change to a copy."""

    model: KernelModel
    arguments: Sequence[Argument]
    entries: Sequence[Entry]
    program_count: float  # A cluster counts as one program for each of its blocks.
    programs_per_sm: float
    block_counts: Array  # As in `Sample`.
    is_truncated: bool = False
    is_balanced: bool = False  # Treat all programs as equal, whatever `block_counts` says.
    has_whole_waves: bool = True

    @property
    def totals(self) -> Counts:
        return sum_counts(entry.counts for entry in self.entries)

    def map_entries(self, change: Callable[[Entry], Entry]) -> Workload:
        return replace(self, entries=list(map(change, self.entries)))

    def replace_entries(self, changed_entries: Mapping[Op | None, Entry]) -> Workload:
        return self.map_entries(lambda entry: changed_entries.get(entry.op, entry))

    def get_mean_execution_count(self, op: Op) -> float:
        """Return how often one program executes `op`."""
        return float(self.block_counts[:, self.model.block_indices[op]].mean())


def _describe_argument(name: str, argument: Any) -> Argument:
    if (tensor := get_base_tensor(argument)) is None:
        return Argument(name, argument if isinstance(argument, int | float) else None)
    last_offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    span_bytes = max(last_offset + 1, 1) * tensor.element_size()
    return Argument(name, None, span_bytes, tuple(tensor.stride()))


def _iter_spill_entries(model: KernelModel, totals: Array) -> Iterator[Entry]:
    """Yield the spills. `totals` has the number of executions of each block."""
    entry_block = model.blocks.index(model.module.kernel.get_body())
    thread_count = model.warp_count * model.target.warp_size * model.cluster_size
    for spill, byte_count in model.spill_bytes.items():
        loops = [op for op, line in model.lines.items() if op.has_trait(Trait.LOOP) and line == spill.loop_line]
        blocks = [model.blocks.index(loop.get_body()) for loop in loops] or [
            model.block_indices[op] for op, line in model.lines.items() if line in (spill.line, spill.loop_line)
        ]
        block = max(blocks, key=totals.__getitem__) if spill.is_in_loop and blocks else entry_block
        yield Entry(None, spill.line, block, Counts(spill_bytes=byte_count * thread_count * float(totals[block])))


def _iter_op_entries(model: KernelModel, sample: Sample, totals: Array) -> Iterator[Entry]:
    for index, op in enumerate(model.ops):
        if op in model.op_counts and totals[block := model.block_indices[op]]:
            counts = sum_counts([model.op_counts[op], sample.accesses.get(index, Counts())])
            if op in model.sites and not counts.requested_bytes:
                counts = counts._replace(round_trips=0, prefetch_trips=0)
            if any(counts):
                yield Entry(
                    op,
                    model.lines[op],
                    block,
                    counts.scale(float(totals[block])),
                    model.sites.get(op),
                    sample.contiguous_bytes.get(index, 0),
                    op in model.latencies and model.latencies[op].is_prefetched,
                )


def measure_workload(model: KernelModel, launch: Launch) -> Workload:
    """Return the workload of `launch`, which must not have run yet. This reads its tensors, and never writes them."""
    arguments = launch.kernel.signature.flatten_arguments(launch.args)
    sites = {index: model.sites[op] for index, op in enumerate(model.ops) if op in model.sites}
    sample = LaunchSampler(launch.kernel, sites, launch.grid, arguments).sample_launch()
    totals = np.mean(sample.block_counts, 0) * launch.program_count
    return Workload(
        model,
        list(map(_describe_argument, launch.kernel.get_parameter_names(launch.args), arguments)),
        [*_iter_op_entries(model, sample, totals), *_iter_spill_entries(model, totals)]
        or [Entry(None, model.definition_line, 0, Counts())],
        launch.program_count * model.cluster_size,
        model.occupancy.programs_per_sm,
        sample.block_counts,
        sample.is_truncated,
    )
