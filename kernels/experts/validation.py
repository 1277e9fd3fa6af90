"""Checks the arguments of `grouped_matmul` and `apply_experts`. `routing.py` checks the values on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from tritonkit.kernels.experts.config import VECTOR_SIZE
from tritonkit.kernels.experts.encodings import Encoding, describe_weights
from tritonkit.kernels.matmul.errors import InvalidOperands
from tritonkit.kernels.matmul.validation import HALF_DTYPES

MAX_GROUP_COUNT = 1024  # A routing program holds one value for each group in registers.
MAX_SIZE = 1 << 30  # Rows and columns are indexed with 32 bits, and so are TMA coordinates.
_MAX_ROW_LENGTH = MAX_SIZE // MAX_GROUP_COUNT
_INDEX_DTYPES = (torch.int32, torch.int64)


def _format_shapes(names: Sequence[str], shapes: Sequence[Sequence[int]]) -> str:
    return ", ".join(f"{name} has shape {tuple(shape)}" for name, shape in zip(names, shapes, strict=False))


def _check_operands(**operands: torch.Tensor) -> None:
    dtype = next(iter(operands.values())).dtype
    if dtype not in HALF_DTYPES or any(operand.dtype != dtype for operand in operands.values()):
        dtypes = ", ".join(f"{name} is {operand.dtype}" for name, operand in operands.items())
        raise InvalidOperands(f"the operands must be all bfloat16 or all float16, but {dtypes}")


def _check_devices(**tensors: torch.Tensor) -> None:
    if len({tensor.device for tensor in tensors.values()}) > 1:
        devices = ", ".join(f"{name} is on {tensor.device}" for name, tensor in tensors.items())
        raise InvalidOperands(f"the tensors must be on one device, but {devices}")


def is_valid_row_length(size: int) -> bool:
    return size % VECTOR_SIZE == 0 and size <= _MAX_ROW_LENGTH


def _check_sizes(group_count: int, row_count: int, row_lengths: dict[str, int]) -> None:
    if not 1 <= group_count <= MAX_GROUP_COUNT:
        raise InvalidOperands(f"the number of groups or experts must be 1 to {MAX_GROUP_COUNT}, but is {group_count}")
    if row_count > MAX_SIZE:
        raise InvalidOperands(f"the groups must have at most {MAX_SIZE} rows in all, but have {row_count}")
    for name, size in row_lengths.items():
        if not is_valid_row_length(size):
            raise InvalidOperands(
                f"{name} must be a multiple of {VECTOR_SIZE} and at most {_MAX_ROW_LENGTH}, but is {size}"
            )


def validate_grouped_matmul(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> tuple[int, ...]:
    """Return the shape of the result, or raise `InvalidOperands`."""
    _check_operands(a=a, b=b)
    _check_devices(a=a, b=b, offsets=offsets)
    if offsets.dtype not in _INDEX_DTYPES:
        raise InvalidOperands(f"offsets must be int32 or int64, but is {offsets.dtype}")
    has_ranks = a.ndim == 2 and b.ndim in (2, 3) and offsets.ndim == 1
    if not has_ranks or a.shape[1] != b.shape[-2] or (b.ndim == 3 and b.shape[0] != offsets.shape[0]):
        raise InvalidOperands(
            "expected a of shape (M, K), b of shape (G, K, N) or (K, N), and offsets of shape (G,), but "
            + _format_shapes(("a", "b", "offsets"), (a.shape, b.shape, offsets.shape))
        )
    (m, k), n, group_count = a.shape, b.shape[-1], offsets.shape[0]
    if b.ndim == 3:
        _check_sizes(group_count, m, {"K": k, "N": n})
        return m, n
    _check_sizes(group_count, k, {"M": m, "N": n})
    return group_count, m, n


class LayerArguments(NamedTuple):
    """The tensors of a call to `apply_experts`. A `QuantizedWeight` is passed as its `words` and its `scales`."""

    x: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor
    expert_ids: torch.Tensor
    expert_weights: torch.Tensor
    gate_up_scale: torch.Tensor | None = None
    down_scale: torch.Tensor | None = None


def validate_layer(arguments: LayerArguments) -> tuple[Encoding, ...]:
    """Return the encodings of `gate_up` and `down`, if they are quantized, or raise `InvalidOperands`."""
    x, gate_up, down, expert_ids, expert_weights, gate_up_scale, down_scale = arguments
    _check_devices(**{name: tensor for name, tensor in arguments._asdict().items() if tensor is not None})
    encodings: tuple[Encoding, ...] = ()
    if gate_up_scale is not None and down_scale is not None:
        _check_operands(x=x)
        encodings = (
            describe_weights("gate_up", gate_up, gate_up_scale, x),
            describe_weights("down", down, down_scale, x),
        )
    elif gate_up_scale is not None or down_scale is not None:
        raise InvalidOperands("gate_up and down must be both quantized, with scales, or both dense")
    else:
        _check_operands(x=x, gate_up=gate_up, down=down)
    if expert_ids.dtype not in _INDEX_DTYPES:
        raise InvalidOperands(f"expert_ids must be int32 or int64, but is {expert_ids.dtype}")
    if expert_weights.dtype not in (*HALF_DTYPES, torch.float32):
        raise InvalidOperands(f"expert_weights must be bfloat16, float16 or float32, but is {expert_weights.dtype}")
    gate_up_shape, down_shape = (weights.shape for weights in encodings or (gate_up, down))
    if (
        (x.ndim, down.ndim, expert_ids.ndim) != (2, 3, 2)
        or x.shape != (expert_ids.shape[0], down_shape[1])
        or gate_up_shape != (down_shape[0], 2 * down_shape[2], down_shape[1])
        or expert_weights.shape != expert_ids.shape
    ):
        shapes = x.shape, gate_up_shape, down_shape, expert_ids.shape, expert_weights.shape
        raise InvalidOperands(
            "expected x of shape (T, H), gate_up of shape (E, 2 * I, H), down of shape (E, H, I), and expert_ids and "
            f"expert_weights of shape (T, top_k), but {_format_shapes(arguments._fields, shapes)}"
        )
    expert_count, hidden_size, intermediate_size = down_shape
    sizes = {"the hidden size": hidden_size, "the intermediate size": intermediate_size}
    _check_sizes(expert_count, expert_ids.numel(), sizes)
    return encodings
