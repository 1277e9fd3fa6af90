"""Adds the launch of a grouped product to a plan."""

from typing import Any, NamedTuple

from tritonkit.compiler.runtime.direct_launch import Descriptor, TensorPlaceholder
from tritonkit.kernels.experts import config_selection
from tritonkit.kernels.experts.blackwell import blackwell_grouped_matmul
from tritonkit.kernels.experts.config import Config, KernelSpec, Product, build_kernel_spec
from tritonkit.kernels.experts.epilogue import OutputArguments
from tritonkit.kernels.experts.gather import GatheredRows
from tritonkit.kernels.experts.hopper import hopper_grouped_matmul
from tritonkit.kernels.experts.launch_plan import PlanBuilder
from tritonkit.kernels.experts.tile_scheduler import count_table_entries
from tritonkit.kernels.matmul.config import WGMMA_ROWS, ceil_div

_SMALL_TILE_REGISTERS = 128  # It leaves half of an SM's registers to the next kernel's programs.


class Rows(NamedTuple):
    """A row-major operand whose rows are divided into groups. With `indices`, row i is row `indices[i]` of `base`."""

    base: TensorPlaceholder
    row_length: int
    row_stride: int
    indices: TensorPlaceholder | None = None


class Weights(NamedTuple):
    """One K by N matrix for each group."""

    base: TensorPlaceholder
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def transposed(self) -> "Weights":
        (group_count, k, n), (group_stride, k_stride, n_stride) = self.shape, self.strides
        return Weights(self.base, (group_count, n, k), (group_stride, n_stride, k_stride))


class Groups(NamedTuple):
    """How rows are divided into groups. A product reads `table` if it is ragged in M, and otherwise `offsets`."""

    row_count: int
    group_count: int
    tile_rows: int
    table: TensorPlaceholder | None
    offsets: TensorPlaceholder | None


def _add_launch(builder: PlanBuilder, config: Config, spec: KernelSpec, item_count: int, *arguments: Any) -> None:
    builder.add_launch(
        hopper_grouped_matmul if config.family == "hopper" else blackwell_grouped_matmul,
        min(item_count, builder.target.sm_count),
        arguments,
        (spec,),
        cluster_size=1 + (config.placement == "paired"),
        is_serialized=config.placement == "ordered",
        maxnreg=_SMALL_TILE_REGISTERS if config.rows == WGMMA_ROWS else None,
    )


def add_ragged_m_product(
    builder: PlanBuilder,
    groups: Groups,
    left: Rows,
    weights: Weights,
    result: OutputArguments,
    n: int,
    *,
    is_gated: bool = False,
    is_fragment_order: bool = False,
) -> None:
    """Add a launch that multiplies each row of `left` by its group's matrix in `weights`, giving `n` columns."""
    k = weights.shape[1]
    k_major = weights.strides[1] == 1
    product = Product(
        None,
        n,
        k,
        "left" if left.indices else None,
        k_major,
        is_gated,
        result.preactivation is not None,
        is_fragment_order,
    )
    config = config_selection.select_config(product, groups.tile_rows, builder.target)
    spec = build_kernel_spec(product, config)
    stored = weights.transposed if k_major else weights
    box = (1, spec.result_columns, config.depth) if k_major else (1, config.depth, spec.result_columns)
    left_argument: GatheredRows | Descriptor = GatheredRows(left.base, left.indices)
    if not left.indices:
        left_box = (1, config.rows // spec.warpgroup_count, config.depth)
        left_argument = Descriptor(left.base, (1, groups.row_count, k), (left.row_stride, left.row_stride, 1), left_box)
    item_count = count_table_entries(groups.row_count, groups.group_count, config.rows) * spec.column_tile_count
    right_argument = Descriptor(stored.base, stored.shape, stored.strides, box)
    _add_launch(builder, config, spec, item_count, left_argument, right_argument, result, groups.table)


def add_ragged_k_product(builder: PlanBuilder, groups: Groups, left: Rows, right: Rows, out: TensorPlaceholder) -> None:
    """Add a launch that writes `left[rows].T @ right[rows]` to `out[group]`, for the rows of each group."""
    m, n = left.row_length, right.row_length
    product = Product(
        m, n, None, "left" if left.indices else "right" if right.indices else None, group_count=groups.group_count
    )
    config = config_selection.select_config(product, config_selection.LARGE_TILE_ROWS, builder.target)
    spec = build_kernel_spec(product, config)

    def build_argument(rows: Rows, box_columns: int) -> GatheredRows | Descriptor:
        if rows.indices:
            return GatheredRows(rows.base, rows.indices)
        shape = (groups.row_count, config.depth, rows.row_length)  # See `producer._load_window`.
        return Descriptor(rows.base, shape, (rows.row_stride, rows.row_stride, 1), (1, config.depth, box_columns))

    operands = build_argument(left, config.rows // spec.warpgroup_count), build_argument(right, config.columns)
    item_count = groups.group_count * ceil_div(m, config.rows) * spec.column_tile_count
    _add_launch(builder, config, spec, item_count, *operands, OutputArguments(out, None), groups.offsets)
