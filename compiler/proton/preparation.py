"""The steps of profiling that need no GPU: finding a kernel's scopes, sizing its buffer and instrumenting it."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Sequence
from typing import Any

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.integer.guarded_cache import GuardedCache
from tritonkit.compiler.analysis.integer.intervals import IntervalAnalysis
from tritonkit.compiler.analysis.partitions import find_partition, get_partitions
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Grid, Kernel
from tritonkit.compiler.errors import UnbalancedScopes, UnsupportedKernel
from tritonkit.compiler.ir.nodes import Block, Module
from tritonkit.compiler.ir.printer import clone_module
from tritonkit.compiler.ir.types import Kind
from tritonkit.compiler.proton.device.buffer_layout import ALL_WARPS_MASK, WORD_BYTES, BufferFormat, BufferShape
from tritonkit.compiler.proton.instrument import instrument_module
from tritonkit.compiler.proton.options import Options
from tritonkit.compiler.proton.placement import insert_automatic_scopes
from tritonkit.compiler.proton.results import MAX_SLICES
from tritonkit.compiler.proton.scopes import ScopeAnalysis
from tritonkit.compiler.runtime.hooks.proton_scopes import read_with_scopes

_MAX_RECORDS = 4096  # Per warp.
# Per warp. If shared memory fits fewer records than this, and fewer than needed, they go directly to global memory.
_MIN_SHARED_RECORDS = 128
_MAX_RECORD_BYTES = 64 << 20
_MAX_SUMMARY_BYTES = 256 << 20  # A larger grid is sampled.
_MIN_SAMPLED_PROGRAMS = 100
# One scope in a loop (two points) costs less than running the instrumented and the plain code concurrently.
_MAX_UNSAMPLED_LOOP_POINTS = 2
_CAPTURE_BYTES = 128  # Shared memory through which partitions receive `TraceParameters`.


def _choose_sampling_period(grid: Grid, records_per_program: float) -> int:
    """Return the default sampling period: the one at which the sampled programs' records about fill a timeline.

    A clock reading prevents the compiler from overlapping the instructions before and after it, which slows down a hot
    loop. Sampling avoids that cost in the programs that the timeline could not show.
    """
    program_count = math.prod(grid)
    max_period = min(int(program_count * records_per_program) // MAX_SLICES, program_count // _MIN_SAMPLED_PROGRAMS)
    # A period that shares a factor with a grid dimension would always sample the same columns.
    return next((period for period in range(max_period, 1, -1) if math.gcd(period, 2 * grid[0] * grid[1]) == 1), 1)


class PreparedKernel:
    """A kernel, a `module` of it that contains scope markers, and the schema of its traces."""

    def __init__(self, kernel: Kernel, module: Module, *, merge_points: bool = True) -> None:
        self.kernel, self._module, self._merge_points = kernel, module, merge_points
        self._scope_analysis = ScopeAnalysis(kernel, module, merge_points=merge_points)
        self.has_discarded_user_scopes = False
        self.schema = self._scope_analysis.schema
        self.is_warp_specialized = len(list(get_partitions(module))) > 1
        self._flow = Flow(module)
        self._integer_parameters = [
            index for index, arg in enumerate(module.kernel.get_body().args) if arg.type.kind is Kind.INT
        ]
        self._record_counts = GuardedCache[bool]()
        self._repeated_point_count = sum(point.is_repeated for point in self.schema.points)

    def get_record_count(self, arguments: Sequence[Any], grid: Grid) -> int:
        """Return an upper bound on the number of records that one warp produces, up to `_MAX_RECORDS`."""
        if not self._repeated_point_count:
            return 0
        inputs = tuple([arguments[index] for index in self._integer_parameters]), grid
        _, (record_count,) = self._record_counts.find(inputs) or self._record_counts.add(inputs, self._count_records)
        return record_count

    def _count_records(self, inputs: tuple[tuple[Any, ...], Grid]) -> tuple[bool, tuple[Any]]:
        """The function that `_record_counts` caches. `inputs` has the integer arguments and the grid."""
        integers, grid = dict(zip(self._integer_parameters, inputs[0], strict=True)), inputs[1]
        scalar_arguments = [integers.get(index) for index in range(len(self._module.kernel.get_body().args))]
        intervals, counts_by_partition = (
            IntervalAnalysis(self._flow, scalar_arguments, grid),
            collections.defaultdict[Block | None, float](int),
        )
        for anchor, point_index in self._scope_analysis.anchors.items():
            counts_by_partition[find_partition(anchor, self._module)] += (
                intervals.get_execution_count(anchor) if self.schema.points[point_index].is_repeated else 0
            )
        return True, (min(counts_by_partition.pop(None, 0) + max(counts_by_partition.values()), _MAX_RECORDS),)

    def choose_buffer_shape(self, record_count: int, grid: Grid, options: Options, shared_budget: int) -> BufferShape:
        """Choose the sampling period, the capacity and the memory space of the buffer for one launch.

        `record_count` is the result of `get_record_count`. `shared_budget` is the number of bytes of shared memory that
        a block can use without losing occupancy.
        """
        metadata, summary_words = self.kernel.compiled.metadata, self.schema.summary_words
        program_count, warp_count = math.prod(grid), metadata.num_warps
        if program_count >= 1 << 32:
            raise UnsupportedKernel(
                f"its grid has {program_count:,} programs, and the limit is 2**32: use a smaller grid"
            )
        warps_per_program = metadata.num_ctas * warp_count
        has_costly_loops = self._repeated_point_count > _MAX_UNSAMPLED_LOOP_POINTS
        period = options.every_program or _choose_sampling_period(
            grid, has_costly_loops * warps_per_program * record_count
        )
        period = max(period, -(-program_count * warps_per_program * summary_words * WORD_BYTES // _MAX_SUMMARY_BYTES))
        capacity = int(
            min(
                record_count,
                _MAX_RECORD_BYTES // (-(-program_count // period) * warps_per_program * WORD_BYTES),
            )
        )
        shared_capacity = (shared_budget - metadata.shared - _CAPTURE_BYTES) // (
            warp_count * WORD_BYTES
        ) - summary_words
        if not options.parallel_finalize:
            in_shared = shared_capacity >= 0
        elif options.buffer == "auto":
            in_shared = record_count > 0 and shared_capacity >= min(capacity, _MIN_SHARED_RECORDS)
        else:
            in_shared = record_count > 0 and shared_capacity >= 0 and options.buffer == "shared"
        is_parallel = options.parallel_finalize or not in_shared
        format = BufferFormat(
            summary_words, record_count > 0, in_shared, period > 1, options.warp_mask != ALL_WARPS_MASK, is_parallel
        )
        return BufferShape(
            format,
            program_count,
            metadata.num_ctas,
            warp_count,
            min(capacity, shared_capacity) if in_shared else capacity,
            period,
        )

    def build_instrumented_module(self, format: BufferFormat) -> Module:
        module = clone_module(self._module)
        instrument_module(module, ScopeAnalysis(self.kernel, module, merge_points=self._merge_points), format)
        return module


@cache_per_kernel
def prepare_kernel(kernel: Kernel, automatic_scopes: bool) -> PreparedKernel:
    """Prepare `kernel` with its user-defined scopes, or with automatic ones if requested or if those are unusable."""
    annotated = None if automatic_scopes else read_with_scopes(kernel)
    if annotated:
        if annotated.ttgir:
            with contextlib.suppress(UnbalancedScopes):
                return PreparedKernel(kernel, annotated.ttgir)
        # Raises UnbalancedScopes if the scopes are unbalanced in the source, and not only after pipelining.
        ScopeAnalysis(kernel, annotated.frontend_ir)
    module = kernel.read_module()
    insert_automatic_scopes(kernel, module)
    prepared_kernel = PreparedKernel(kernel, module)
    prepared_kernel.has_discarded_user_scopes = annotated is not None
    return prepared_kernel
