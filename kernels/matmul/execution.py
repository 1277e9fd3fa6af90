"""Runs a matmul on tensors. Everything that depends only on their shapes, strides and dtypes is cached."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from tritonkit.compiler.runtime.device import get_current_target, get_virtual_driver
from tritonkit.compiler.runtime.tensor_extents import count_span_elements
from tritonkit.kernels.matmul.config import ALIGNMENT, SCALE_BLOCK_SIZE, Scaling, ceil_div
from tritonkit.kernels.matmul.config_selection import DEFAULT_OPTIONS, Options, select_config
from tritonkit.kernels.matmul.errors import InvalidOperands
from tritonkit.kernels.matmul.matrices import MatmulDescriptor, MatrixBatch
from tritonkit.kernels.matmul.plan import Plan
from tritonkit.kernels.matmul.validation import check_out, infer_encoding, validate_arguments
from tritonkit.kernels.matmul.workspace import make_allocator

_MAX_CACHED_CALLS = 4096
_call_cache: dict[tuple[Any, ...], "PreparedCall"] = {}


def _merge_strides(sizes: Sequence[int], strides: Sequence[int]) -> int | None:
    """Return the stride of these dimensions flattened into one, or None if they cannot be flattened."""
    dimensions = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size != 1]
    if any(outer_stride != size * stride for (_, outer_stride), (size, stride) in itertools.pairwise(dimensions)):
        return None
    return dimensions[-1][1] if dimensions else 0


def _describe_tensor(tensor: torch.Tensor, batch_shape: Sequence[int]) -> MatrixBatch | None:
    """Describe `tensor` broadcast to `batch_shape`. Return None if the batch dimensions have no single stride."""
    *strides, row_stride, column_stride = tensor.expand(*batch_shape, -1, -1).stride()
    if (stride := _merge_strides(batch_shape, strides)) is None:
        return None
    shape = (math.prod(batch_shape) if stride else 1, tensor.shape[-2], tensor.shape[-1])
    return MatrixBatch(shape, (stride, row_stride, column_stride), tensor.dtype, tensor.data_ptr() % ALIGNMENT == 0)


def _describe_contiguous(batch_shape: Sequence[int], rows: int, columns: int, dtype: torch.dtype) -> MatrixBatch:
    return MatrixBatch((math.prod(batch_shape), rows, columns), (rows * columns, columns, 1), dtype)


def _is_writable(out: MatrixBatch | None, batch_size: int) -> bool:
    """Return whether the rows of `out` are contiguous and no two of its elements overlap."""
    if not out or out.shape[0] != batch_size or (out.shape[2] > 1 and out.strides[2] != 1):
        return False
    covered_elements = out.shape[2]
    for stride, size in sorted(zip(out.strides[:2], out.shape[:2], strict=True)):
        if size > 1 and stride < covered_elements:
            return False
        covered_elements += stride * (size - 1)
    return True


def _flatten_batch(matrices: MatrixBatch) -> MatrixBatch | None:
    """Merge the batch dimension into the rows. Return None if the strides do not allow it."""
    (batch, rows, columns), stride = matrices.shape, _merge_strides(matrices.shape[:2], matrices.strides[:2])
    if stride is None:
        return None
    return matrices._replace(shape=(1, batch * rows, columns), strides=(0, stride, matrices.strides[2]))


def _describe_fp8_scales(scale: torch.Tensor, line_count: int, is_b: bool) -> tuple[MatrixBatch, int]:
    """Return `scale` as a matrix of line blocks by K blocks, and the number of lines in a block."""
    scale = scale.reshape(1, 1) if scale.numel() == 1 else scale.T if is_b else scale
    # A broadcast scale has either granularity. This choice is the faster one, and is the same for every M.
    is_per_line = not is_b if len(scale) == 1 else len(scale) == line_count
    lines_per_block = 1 if is_per_line else SCALE_BLOCK_SIZE
    shape = ceil_div(line_count, lines_per_block), max(scale.shape[1], 1)
    line_stride, k_stride = (stride * (size > 1) for size, stride in zip(scale.shape, scale.stride(), strict=True))
    return MatrixBatch((1, *shape), (0, line_stride, k_stride), torch.float32), lines_per_block


def _add_scales(
    matmul: MatmulDescriptor, a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor | None, scale_b: torch.Tensor
) -> MatmulDescriptor:
    if scale_a is None:
        if b.data_ptr() % ALIGNMENT or scale_b.data_ptr() % ALIGNMENT:
            raise InvalidOperands(f"the tensors of a 4-bit weight must start on {ALIGNMENT}-byte boundaries")
        encoding, (group_count, padded_n) = infer_encoding(a, b, scale_b), scale_b.shape[:2]
        dtype = torch.int32 if encoding.format == "int4" else torch.uint8
        return matmul._replace(
            encoding=encoding, scale_b=MatrixBatch((1, padded_n, group_count), (0, 1, padded_n), dtype)
        )
    a_matrix, a_lines = _describe_fp8_scales(scale_a, len(a), False)
    b_matrix, b_lines = _describe_fp8_scales(scale_b, b.shape[1], True)
    k_block_count = max(a_matrix.shape[2], b_matrix.shape[2])
    a_matrix, b_matrix = (x._replace(shape=(*x.shape[:2], k_block_count)) for x in (a_matrix, b_matrix))
    return matmul._replace(scaling=Scaling(a_lines, b_lines, k_block_count > 1), scale_a=a_matrix, scale_b=b_matrix)


def _get_span_bytes(tensor: torch.Tensor | None) -> int:
    """Return the number of bytes from the first element of `tensor` to the end of its last."""
    return 0 if tensor is None else count_span_elements(tensor.shape, tensor.stride()) * tensor.itemsize


class PreparedCall:
    """The plan, and the operand copies that it requires, for one combination of shapes, strides and dtypes."""

    def __init__(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        bias: torch.Tensor | None,
        activation: Any,
        out_dtype: torch.dtype | None,
        out: torch.Tensor | None,
        tf32: bool,
        options: Options,
        scale_a: torch.Tensor | None,
        scale_b: torch.Tensor | None,
    ) -> None:
        self.shape, self.dtype = validate_arguments(a, b, bias, activation, out_dtype, scale_a, scale_b)
        if out is not None:
            check_out(out, self.shape, self.dtype, a.device)
        if not (a.is_cuda or (a.is_cpu and get_virtual_driver())):
            raise InvalidOperands(f"the tensors must be on a CUDA device, but they are on {a.device}")
        self.allocate_output = make_allocator(self.shape, self.dtype, a.is_cuda)
        *self._batch_shape, m, n = self.shape
        k, batch_size = a.shape[-1], math.prod(self._batch_shape)
        left, right = _describe_tensor(a, self._batch_shape), _describe_tensor(b, self._batch_shape)
        self._must_copy_a, self._must_copy_b = left is None, right is None
        left = left or _describe_contiguous(self._batch_shape, m, k, a.dtype)
        right = right or _describe_contiguous(self._batch_shape, k, n, b.dtype)
        result = (
            _describe_contiguous(self._batch_shape, m, n, self.dtype)
            if out is None
            else _describe_tensor(out, self._batch_shape)
        )
        self._span_bytes = [_get_span_bytes(tensor) for tensor in (a, b, bias, scale_a, scale_b, out)]
        self.descriptor: MatmulDescriptor | None = None
        self.writes_in_place = _is_writable(result, batch_size)
        if not (result and self.writes_in_place and batch_size * m * n):
            return
        flat_left, flat_result = _flatten_batch(left), _flatten_batch(result)
        if right.shape[0] == 1 and left.shape[0] == batch_size and flat_left and flat_result:
            left, result = flat_left, flat_result
        matmul = MatmulDescriptor(
            left,
            right.transposed,
            result,
            tf32,
            None if bias is None else bias.dtype,
            activation,
        )
        if scale_b is not None and k:  # An empty sum needs no scales, and there may be none to read.
            matmul = _add_scales(matmul, a, b, scale_a, scale_b)
        self.descriptor = matmul.replace_row_count(1) if left.is_vector and batch_size == 1 else matmul
        self.target, self._options, self._is_cuda = get_current_target(), options, a.is_cuda

    @functools.cached_property
    def plan(self) -> Plan | None:
        """The compiled launches, or None if the result is empty or `out` cannot be written in place."""
        if not self.descriptor:
            return None
        config = select_config(self.descriptor.problem, self.target, self._options)
        return Plan(self.descriptor, config, self.target, self._is_cuda)

    def overlaps_input(self, out: torch.Tensor, *inputs: torch.Tensor | None) -> bool:
        start = out.data_ptr()
        for tensor, span in zip(inputs, self._span_bytes, strict=False):
            if tensor is not None and -span < tensor.data_ptr() - start < self._span_bytes[-1]:
                return True
        return False

    def __call__(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        scale_a: torch.Tensor | None,
        scale_b: torch.Tensor | None,
    ) -> None:
        if self._must_copy_a:
            a = a.expand(*self._batch_shape, -1, -1).contiguous()
        if self._must_copy_b:
            b = b.expand(*self._batch_shape, -1, -1).contiguous()
        if self.plan:
            self.plan(a, b, None if bias is None else bias.contiguous(), out, scale_a, scale_b)


def get_tensor_key(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Return the properties of `tensor` that validation and plans depend on."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % ALIGNMENT


def get_prepared_call(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    options: Options = DEFAULT_OPTIONS,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
) -> PreparedCall:
    tf32 = a.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    optional_keys = None if bias is None else get_tensor_key(bias), None if out is None else get_tensor_key(out)
    key = (
        get_tensor_key(a),
        get_tensor_key(b),
        optional_keys,
        None if scale_a is None else get_tensor_key(scale_a),
        None if scale_b is None else get_tensor_key(scale_b),
        activation,
        out_dtype,
        tf32,
        options,
        get_virtual_driver(),
    )
    if not (call := _call_cache.get(key)):
        if len(_call_cache) >= _MAX_CACHED_CALLS:
            _call_cache.clear()  # An LRU cache would add Python code, and a lock, to every call.
        call = _call_cache[key] = PreparedCall(a, b, bias, activation, out_dtype, out, tf32, options, scale_a, scale_b)
    return call


def multiply(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    options: Options = DEFAULT_OPTIONS,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return `activation(a @ b + bias)`, bypassing autograd and torch's dispatcher."""
    if a.is_cuda and a.get_device() != torch._C._cuda_getDevice():
        with torch.cuda.device(a.device):
            return multiply(a, b, bias, activation, out_dtype, out, options, scale_a, scale_b)
    call = get_prepared_call(a, b, bias, activation, out_dtype, out, options, scale_a, scale_b)
    if out is None:
        out = call.allocate_output(a)
    elif not call.writes_in_place or call.overlaps_input(out, a, b, bias, scale_a, scale_b):
        return out.copy_(multiply(a, b, bias, activation, out_dtype, None, options, scale_a, scale_b))
    else:
        torch.autograd.graph.increment_version(out)
    call(a, b, bias, out, scale_a, scale_b)
    return out
