"""The description of a grouped product, the configuration of its kernel, and the constants derived from them.

A group is a range of consecutive rows that share a weight matrix: in an expert layer, the tokens of one expert. A
product is ragged in M if the groups divide the rows of the result, and ragged in K if they divide the sum, so that each
group has a result of its own. `kernels.matmul.config` defines tile, step, stage, chunk and box.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tritonkit.kernels.matmul.config import WGMMA_ROWS, PipelineSpec, Placement, ceil_div

ITEMSIZE = 2  # Operands and results are float16 or bfloat16.
VECTOR_SIZE = 8  # Elements in 16 bytes. Every row length is a multiple of it.
FRAGMENT_COLUMNS = 32  # The period of the fragment order: see `epilogue.to_fragment_order`.


class Product(NamedTuple):
    """The properties of a grouped product that its kernel is specialized for."""

    m: int | None
    """None if the product is ragged in M. The other two sizes are those of a weight, so a model has few."""
    n: int
    """The number of result columns."""
    k: int | None
    """None if the product is ragged in K."""
    gathered_operand: Literal["left", "right"] | None = None
    """The operand whose rows are read through an index tensor."""
    right_k_major: bool = False
    is_gated: bool = False
    """Whether the result is `silu(gate) * up`, where `gate` and `up` are the halves of the product's columns."""
    saves_preactivation: bool = False
    """Whether a gated product also stores `gate` and `up`."""
    is_fragment_order: bool = False
    """Whether the result's columns are stored in fragment order, which only `token_kernels.combine_rows` reads."""
    group_count: int | None = None
    """Given only if the product is ragged in K."""


class Config(NamedTuple):
    """The tunable parameters of a grouped product. A tile has `rows` by `columns` elements, and a step `depth`."""

    family: Literal["hopper", "blackwell"]
    rows: int
    columns: int
    depth: int = 64
    stages: int = 0
    defer: bool = False
    """Whether a tile's epilogue runs during the first steps of the next tile."""
    chunk_columns: int = 32
    chunks_per_step: int = 1
    """The number of deferred chunks that one step stores."""
    placement: Placement = "any"


@dataclass(frozen=True, kw_only=True)
class KernelSpec(PipelineSpec):
    """The compile-time constants of a grouped kernel: the fields of `Product` and `Config`."""

    m: int | None
    n: int
    k: int | None
    group_count: int | None
    column_tile_count: int
    is_ragged_k: bool
    gathers_left: bool
    gathers_right: bool
    is_gated: bool
    is_fragment_order: bool
    result_columns: int
    """The number of result columns in a tile, which is half of `tile_columns` for a gated product."""
    is_deferred: bool
    chunks_per_step: int


def build_kernel_spec(product: Product, config: Config) -> KernelSpec:
    return KernelSpec(
        m=product.m,
        n=product.n,
        k=product.k,
        group_count=product.group_count,
        column_tile_count=ceil_div(product.n * (1 + product.is_gated), config.columns),
        tile_rows=config.rows,
        tile_columns=config.columns,
        padded_columns=config.columns,
        tile_depth=config.depth,
        stage_count=config.stages,
        warpgroup_count=config.rows // WGMMA_ROWS if config.family == "hopper" else 1,
        is_ragged_k=product.k is None,
        gathers_left=product.gathered_operand == "left",
        gathers_right=product.gathered_operand == "right",
        left_k_major=product.k is not None,
        right_k_major=product.right_k_major,
        is_gated=product.is_gated,
        is_fragment_order=product.is_fragment_order,
        result_columns=config.columns // (1 + product.is_gated),
        is_deferred=config.defer,
        chunk_columns=config.chunk_columns,
        chunks_per_step=config.chunks_per_step,
    )
