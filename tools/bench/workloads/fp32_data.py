"""Operands that stress the accuracy of an fp32 matmul. Each function takes M, which is also N, and K."""

from collections.abc import Callable

import torch

Operands = tuple[torch.Tensor, torch.Tensor]


def _make_normal(m: int, k: int) -> Operands:
    return torch.randn(m, k, device="cuda"), torch.randn(m, k, device="cuda").T


def _make_positive(m: int, k: int) -> Operands:
    """Truncation errors do not cancel in these sums."""
    a, b = _make_normal(m, k)
    return a.abs(), b.abs()


def _make_wide_range(m: int, k: int) -> Operands:
    (a, b), (a_exponents, b_exponents) = _make_normal(m, k), _make_normal(m, k)
    return a * torch.exp2(8 * a_exponents), b * torch.exp2(8 * b_exponents)


def _make_cancelling(m: int, k: int) -> Operands:
    """The second half of each sum is the negated first half, to within 1e-4."""
    a, b = _make_normal(m, k // 2)
    return torch.cat([a, a], 1), torch.cat([b.T, -b.T * (1 + 1e-4 * torch.randn_like(b.T))], 1).T


def _make_subnormal(m: int, k: int) -> Operands:
    a, b = _make_normal(m, k)
    return a * 1e-41, b * 1e20


FP32_DISTRIBUTIONS: dict[str, Callable[[int, int], Operands]] = {
    "normal": _make_normal,
    "positive": _make_positive,
    "wide range": _make_wide_range,
    "cancelling": _make_cancelling,
    "subnormal": _make_subnormal,
}


def compute_componentwise_error(result: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> float:
    """Return the root mean square error of `result`, with each element's relative to that of `abs(a) @ abs(b)`.

    On wide-range data, the error relative to the norm of the product is the rounding error of its one largest element.
    """
    a, b = a.double(), b.double()
    return float(((result - a @ b) / (a.abs() @ b.abs())).square().mean().sqrt())
