"""Runs grouped products and expert layers on tensors, bypassing autograd and torch's dispatcher."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence

import torch

from tritonkit.compiler.errors import UnsupportedSetup
from tritonkit.compiler.runtime.device import get_current_target, get_virtual_driver
from tritonkit.kernels.experts.config import VECTOR_SIZE, Product
from tritonkit.kernels.experts.config_selection import select_config, select_tile_rows
from tritonkit.kernels.experts.encodings import Encoding
from tritonkit.kernels.experts.grouped_plans import add_ragged_k_matmul, add_ragged_m_matmul
from tritonkit.kernels.experts.launch_plan import LaunchPlan, PlanBuilder
from tritonkit.kernels.experts.layer_plans import Layer, add_backward_pass, add_forward_pass, add_quantized_forward_pass
from tritonkit.kernels.experts.quantized_products import add_dequantization
from tritonkit.kernels.experts.validation import (
    MAX_SIZE,
    LayerArguments,
    is_valid_row_length,
    validate_grouped_matmul,
    validate_layer,
)
from tritonkit.kernels.matmul.config import ALIGNMENT, ceil_div
from tritonkit.kernels.matmul.errors import InvalidOperands
from tritonkit.kernels.matmul.execution import get_tensor_key
from tritonkit.kernels.matmul.validation import HALF_DTYPES

SUPPORTED_CAPABILITIES = (90, 100, 103)
_MAX_CACHED_PLANS = 4096
# The fused product decodes a weight again for every 16 rows. Above this mean number of rows for each expert, it is
# faster to write dense weights once.
_MAX_FUSED_DECODING_ROWS = 48
_validated_layers: dict[Hashable, Layer] = {}
"""The layers of earlier forward passes whose arguments needed no copy. Validation takes much of the host time."""


@functools.lru_cache(_MAX_CACHED_PLANS)
def _get_plan(
    add_launches: Callable[..., None], parameters: tuple[Hashable, ...], device: torch.device, virtual_driver: object
) -> LaunchPlan:
    is_cuda = device.type == "cuda"
    if not (is_cuda or (device.type == "cpu" and virtual_driver)):
        raise InvalidOperands(f"the tensors must be on a CUDA device, but they are on {device}")
    if (target := get_current_target()).is_amd or target.capability not in SUPPORTED_CAPABILITIES:
        raise UnsupportedSetup(f"grouped products need an sm_90, sm_100 or sm_103 GPU, but this one is {target.name}")
    builder = PlanBuilder(target, is_cuda)
    add_launches(builder, *parameters)
    return LaunchPlan(builder)


def _run_plan(add_launches: Callable[..., None], parameters: tuple[Hashable, ...], *tensors: torch.Tensor) -> None:
    """Launch the plan that `add_launches(builder, *parameters)` builds, on the device of `tensors`."""
    if tensors[0].is_cuda and tensors[0].get_device() != torch._C._cuda_getDevice():
        with torch.cuda.device(tensors[0].device):
            return _run_plan(add_launches, parameters, *tensors)
    return _get_plan(add_launches, parameters, tensors[0].device, get_virtual_driver())(*tensors)


def _make_contiguous(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor`, or a copy if it is not contiguous and 16-byte aligned."""
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _has_aligned_rows(tensor: torch.Tensor) -> bool:
    *outer_strides, inner_stride = tensor.stride()
    is_aligned = tensor.data_ptr() % ALIGNMENT == 0
    return is_aligned and inner_stride == 1 and all(stride and stride % VECTOR_SIZE == 0 for stride in outer_strides)


def _make_row_major(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor`, or a copy if TMA cannot read its rows."""
    return tensor if _has_aligned_rows(tensor) else tensor.new_empty(tensor.shape).copy_(tensor)


def _make_readable(weights: torch.Tensor) -> torch.Tensor:
    """Return `weights`, or a copy if TMA can read neither its rows nor its columns."""
    return weights if weights.stride(-2) == 1 and _has_aligned_rows(weights.mT) else _make_row_major(weights)


def multiply_groups(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Return `grouped_matmul(a, b, offsets)`."""
    out = a.new_empty(validate_grouped_matmul(a, b, offsets))
    if not (a.numel() and b.numel()):
        return out.zero_()
    offsets = _make_contiguous(offsets)
    common = a.dtype, offsets.dtype
    if b.ndim == 3:
        a, b = _make_row_major(a), _make_readable(b)
        _run_plan(add_ragged_m_matmul, (*common, a.shape[0], a.stride(0), b.shape, b.stride()), a, b, offsets, out)
    else:
        a, b = _make_row_major(a.T), _make_row_major(b)
        _run_plan(add_ragged_k_matmul, (*common, b.shape[0], a.stride(0), b.stride(0), out.shape), a, b, offsets, out)
    return out


def multiply_gated(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor | None:
    """Return SwiGLU of `a @ b` for a matrix `b`, computed as one group, or None if that is impossible or slow."""
    is_valid = b.ndim == 2 and a.shape[-1:] == b.shape[:1] and (a.dtype, a.device) == (b.dtype, b.device)
    if not (is_valid and a.dtype in HALF_DTYPES and a.numel() and (a.is_cuda or get_virtual_driver())):
        return None
    (k, column_count), m, target = b.shape, a.numel() // a.shape[-1], get_current_target()
    is_supported = not target.is_amd and target.capability in SUPPORTED_CAPABILITIES
    has_valid_sizes = m <= MAX_SIZE and column_count % 2 == 0 and all(map(is_valid_row_length, (k, column_count // 2)))
    if not (is_supported and has_valid_sizes):
        return None
    tile_rows = select_tile_rows(m, 1, target)
    config = select_config(Product(None, column_count // 2, k, is_gated=True), tile_rows, target)
    if 2 * ceil_div(m, tile_rows) * ceil_div(column_count, config.columns) < target.sm_count:
        return None  # The dense kernels fill the GPU by splitting K.
    out = a.new_empty((*a.shape[:-1], column_count // 2))
    a, b = _make_row_major(a.reshape(m, k)), _make_readable(b[None])
    _run_plan(add_ragged_m_matmul, (a.dtype, None, m, a.stride(0), b.shape, b.stride(), True), a, b, out)
    return out


def _prepare_scales(scales: torch.Tensor | None, encoding: Encoding) -> torch.Tensor:
    assert scales is not None
    return _make_contiguous(scales).view(-1).view(encoding.scale_dtype)


def _dequantize_weights(arguments: LayerArguments, encodings: Sequence[Encoding]) -> LayerArguments:
    """Return `arguments` with dense weights."""
    weights = [arguments.gate_up, arguments.down]
    for index, encoding in enumerate(encodings):
        values, scales = _make_contiguous(weights[index]), _prepare_scales(arguments[5 + index], encoding)
        weights[index] = dense = arguments.x.new_empty(encoding.shape)
        _run_plan(add_dequantization, (encoding, dense.dtype), values, scales, dense)
    return LayerArguments(arguments.x, weights[0], weights[1], arguments.expert_ids, arguments.expert_weights)


def _prepare_layer(
    arguments: LayerArguments, encodings: tuple[Encoding, ...] = ()
) -> tuple[Layer, tuple[torch.Tensor, ...]]:
    """Return the description of a call, and its tensors in layouts that the kernels read."""
    x, expert_ids, expert_weights = map(_make_contiguous, (arguments.x, arguments.expert_ids, arguments.expert_weights))
    gate_up, down = map(_make_contiguous if encodings else _make_readable, (arguments.gate_up, arguments.down))
    sizes = *expert_ids.shape, down.shape[0], x.shape[1], gate_up.shape[1] // 2
    dtypes = x.dtype, expert_ids.dtype, expert_weights.dtype
    layer = Layer._make((*sizes, gate_up.stride(), down.stride(), *dtypes, encodings))
    return layer, (x, gate_up, down, expert_ids, expert_weights, *map(_prepare_scales, arguments[5:], encodings))


def get_preactivation_shape(arguments: LayerArguments) -> tuple[int, int]:
    return arguments.expert_ids.numel(), arguments.gate_up.shape[1]


def allocate_results(arguments: LayerArguments, saves_preactivation: bool) -> list[torch.Tensor]:
    """Allocate the output, and then the preactivation if it is saved."""
    out = arguments.x.new_empty(arguments.x.shape)
    return [out, out.new_empty(get_preactivation_shape(arguments))] if saves_preactivation else [out]


def _is_empty(arguments: LayerArguments) -> bool:
    return not (arguments.expert_ids.numel() and arguments.gate_up.numel())


def run_forward_pass(arguments: LayerArguments, saves_preactivation: bool = False) -> list[torch.Tensor]:
    """Return the results that `allocate_results` lists."""
    key = saves_preactivation, *[None if tensor is None else get_tensor_key(tensor) for tensor in arguments]
    if layer := _validated_layers.get(key):
        tensors = *arguments[:5], *map(_prepare_scales, arguments[5:], layer.encodings)
    else:
        encodings = validate_layer(arguments)
        if _is_empty(arguments):
            return [result.zero_() for result in allocate_results(arguments, saves_preactivation)]
        has_few_rows = arguments.expert_ids.numel() <= _MAX_FUSED_DECODING_ROWS * arguments.down.shape[0]
        if has_few_rows and not saves_preactivation:
            layer, tensors = _prepare_layer(arguments, encodings)
        else:
            layer, tensors = _prepare_layer(_dequantize_weights(arguments, encodings))
        if all(map(operator.is_, tensors[:5], arguments)):
            if len(_validated_layers) >= _MAX_CACHED_PLANS:
                _validated_layers.clear()
            _validated_layers[key] = layer
    results = allocate_results(arguments, saves_preactivation)
    if layer.encodings:
        _run_plan(add_quantized_forward_pass, (layer,), *tensors, *results)
    else:
        _run_plan(add_forward_pass, (layer, saves_preactivation), *tensors, *results)
    return results


def allocate_gradients(arguments: LayerArguments, needs_gradient: Sequence[bool]) -> list[torch.Tensor]:
    """Allocate the gradient of `expert_weights`, and those of `x`, `gate_up` and `down` that are needed."""
    tensors = arguments.expert_weights, *itertools.compress(arguments[:3], needs_gradient)
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


def run_backward_pass(
    arguments: LayerArguments, preactivation: torch.Tensor, out_gradient: torch.Tensor, needs_gradient: Sequence[bool]
) -> list[torch.Tensor]:
    """Return the gradients that `allocate_gradients` lists."""
    encodings, x = validate_layer(arguments), arguments.x
    if encodings and any(needs_gradient[1:]):
        raise InvalidOperands("apply_experts has no derivative with respect to quantized weights")
    for name, tensor, shape in (
        ("preactivation", preactivation, get_preactivation_shape(arguments)),
        ("out_gradient", out_gradient, tuple(x.shape)),
    ):
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, x.dtype, x.device):
            raise InvalidOperands(f"{name} must have shape {shape}, and the dtype and device of x")
    gradients = allocate_gradients(arguments, needs_gradient)
    if _is_empty(arguments):
        return [gradient.zero_() for gradient in gradients]
    layer, tensors = _prepare_layer(_dequantize_weights(arguments, encodings))
    tensors += (_make_contiguous(preactivation), _make_contiguous(out_gradient))
    _run_plan(add_backward_pass, (layer, tuple(needs_gradient)), *tensors, *gradients)
    return gradients
