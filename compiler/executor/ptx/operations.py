"""PTX's types, and the description of an instruction that computes one register from others."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tritonkit.compiler.executor.values import Array

DTYPES: dict[str, np.dtype[Any]] = {
    **{
        f"{kind}{8 * size}": np.dtype(f"{'i' if kind == 's' else 'u'}{size}") for kind in "bus" for size in (1, 2, 4, 8)
    },
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "pred": np.dtype(bool),
}


class Operation(NamedTuple):
    function: Callable[..., Array]  # Returns an array whose dtype is that of the destination.
    source_types: tuple[str, ...]
