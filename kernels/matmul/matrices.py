"""The memory layouts of a matmul's tensors, without their data."""

import math
from typing import NamedTuple

import torch

from tritonkit.kernels.matmul.config import (
    ALIGNMENT,
    CACHE_LINE_BYTES,
    PLANE_COUNT,
    PLANE_DEPTH,
    Activation,
    OperandLayout,
    Problem,
    Scaling,
    WeightEncoding,
    ceil_div,
)


class MatrixBatch(NamedTuple):
    """A batch of matrices. An operand's rows run along M or N, and its columns along K."""

    shape: tuple[int, int, int]
    strides: tuple[int, int, int]
    dtype: torch.dtype
    is_base_aligned: bool = True

    @property
    def transposed(self) -> "MatrixBatch":
        (batch, rows, columns), (batch_stride, row_stride, column_stride) = self.shape, self.strides
        return self._replace(shape=(batch, columns, rows), strides=(batch_stride, column_stride, row_stride))

    @property
    def is_vector(self) -> bool:
        """Whether it is one contiguous row."""
        return self.shape[:2] == (1, 1) and self.strides[2] == 1

    @property
    def aligned_strides(self) -> tuple[int, int, int] | None:
        """The strides for a TMA descriptor, or None unless the rows are contiguous and 16-byte aligned."""
        alignment = ALIGNMENT // self.dtype.itemsize
        # A dimension of size 1 may have any stride.
        dimensions = zip(self.shape, self.strides, (alignment, alignment, 1), strict=True)
        batch, row, column = (stride if size > 1 else default for size, stride, default in dimensions)
        is_aligned = (
            self.is_base_aligned and column == 1 and all(stride and stride % alignment == 0 for stride in (batch, row))
        )
        return (batch, row, column) if is_aligned else None

    @property
    def operand_layout(self) -> OperandLayout:
        for k_major, strides in ((True, self.aligned_strides), (False, self.transposed.aligned_strides)):
            if strides:
                pitch = strides[1] * self.dtype.itemsize if self.shape[1 if k_major else 2] > 1 else 0
                return OperandLayout(k_major, math.gcd(pitch, CACHE_LINE_BYTES))
        return OperandLayout(k_major=self.strides[2] <= self.strides[1] or self.shape[1] == 1, alignment=0)

    @property
    def packed(self) -> "MatrixBatch":
        """The layout of the packed copy.

        Rows longer than a cache line start on a cache line, and the pitch is a multiple of 16 elements.
        """
        (_, rows, k), cache_line_elements = self.shape, CACHE_LINE_BYTES // self.dtype.itemsize
        alignment = cache_line_elements if k > cache_line_elements else ALIGNMENT
        pitch = ceil_div(k, alignment) * alignment
        return MatrixBatch(self.shape, (rows * pitch, pitch, 1), self.dtype)

    @property
    def planes(self) -> "MatrixBatch":
        """The layout of the bf16 planes of an fp32 operand. They alternate along K, each `PLANE_DEPTH` elements."""
        batch, rows, k = self.shape
        pitch = ceil_div(k, PLANE_DEPTH) * PLANE_DEPTH * PLANE_COUNT
        return MatrixBatch((batch, rows, pitch), (rows * pitch, pitch, 1), torch.bfloat16)


class MatmulDescriptor(NamedTuple):
    """A matmul, without its data. An operand with a batch size of 1 is broadcast, and `out` has contiguous rows."""

    a: MatrixBatch
    b: MatrixBatch
    out: MatrixBatch
    tf32: bool = False
    bias: torch.dtype | None = None
    activation: Activation | None = None
    scaling: Scaling | None = None
    encoding: WeightEncoding | None = None
    """If it is set, `b` describes the words that hold the codes."""
    scale_a: MatrixBatch | None = None
    """One matrix of line blocks by K blocks. A dimension that is broadcast has a stride of 0."""
    scale_b: MatrixBatch | None = None

    def replace_row_count(self, m: int) -> "MatmulDescriptor":
        """Return the same matmul with `m` rows. The rows of a single-row operand or result become contiguous."""

        def resize(matrices: MatrixBatch) -> MatrixBatch:
            (batch, _, columns), strides = matrices.shape, matrices.strides
            return matrices._replace(
                shape=(batch, m, columns), strides=(0, columns, 1) if matrices.is_vector else strides
            )

        return self._replace(a=resize(self.a), out=resize(self.out))

    @property
    def problem(self) -> Problem:
        (batch, m, n), out_itemsize = self.out.shape, self.out.dtype.itemsize
        # A single row has the layout of a row of a matrix, so that it needs no kernel of its own.
        a = self.replace_row_count(2).a if self.a.is_vector else self.a
        return Problem(
            m=m,
            n=n,
            k=self.a.shape[2],
            itemsize=self.a.dtype.itemsize,
            out_itemsize=out_itemsize,
            a=a.operand_layout,
            b=self.b.operand_layout,
            batch=batch,
            tf32=self.tf32,
            out_aligned=self.out.aligned_strides is not None and n * out_itemsize % ALIGNMENT == 0,
            bias=self.bias is not None,
            activation=self.activation,
            scaling=self.scaling,
            encoding=self.encoding,
        )
