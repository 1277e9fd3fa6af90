"""Selects the configuration of a grouped product from its sizes. The group sizes are not known on the host."""

import functools

from tritonkit.compiler.compat.targets import Target
from tritonkit.kernels.experts.config import Config, Product
from tritonkit.kernels.experts.shared_memory import compute_max_stages
from tritonkit.kernels.matmul.config import ceil_div

LARGE_TILE_ROWS, _SMALL_TILE_ROWS = 128, 64
_MAX_SMALL_GROUP_ROWS = 48  # With this mean, a group rarely needs a second small tile.
_MIN_LONG_K = 768  # A tile has enough steps to store the previous one in eight of them.
_NARROW_TILE_COST = 0.6  # The time of a tile of 128 columns, relative to one of 256.


def select_tile_rows(row_count: int, group_count: int, target: Target) -> int:
    """Return the tile height of the products that are ragged in M and share a tile table."""
    has_small_groups = row_count <= _MAX_SMALL_GROUP_ROWS * group_count
    return _SMALL_TILE_ROWS if target.capability == 90 and has_small_groups else LARGE_TILE_ROWS


def _select_tile(product: Product, tile_rows: int, target: Target) -> Config:
    if tile_rows == _SMALL_TILE_ROWS:  # The weights' bytes bound the time, and narrow tiles spread them over all SMs.
        return Config("hopper", tile_rows, 128)
    column_count = product.n * (1 + product.is_gated)
    columns = 128 if ceil_div(column_count, 128) * _NARROW_TILE_COST < ceil_div(column_count, 256) else 256
    if target.capability != 90:
        return Config("blackwell", tile_rows, columns)
    config = Config("hopper", tile_rows, columns, defer=True, placement="paired")
    if product.k and product.k >= _MIN_LONG_K and not product.saves_preactivation:  # Each step stores less.
        return config._replace(chunk_columns=16 if product.is_gated else 32)
    # A tile is stored in at most four steps, which is all that the second product of a fine-grained layer has.
    return config._replace(chunks_per_step=1 if product.is_gated else 2)


@functools.cache
def select_config(product: Product, tile_rows: int, target: Target) -> Config:
    config = _select_tile(product, tile_rows, target)
    return config._replace(stages=compute_max_stages(product, config, target))
