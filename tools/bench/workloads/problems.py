"""Inputs, launches and reference results for the workloads. `n` is the size along one dimension; 4096 fills an H100."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonkit.tools.bench.workloads import standard


class Problem(NamedTuple):
    launch: Callable[[], Any]
    output: torch.Tensor
    expected: Callable[[], torch.Tensor]  # Computes the expected output of the next launch.

    def launch_and_verify(self) -> None:
        expected = self.expected().float()
        self.launch()
        error = float((self.output.float() - expected).norm() / expected.norm())
        if not error < 1e-2:
            raise AssertionError(f"the relative error of the result is {error:.3g}, above 0.01")


def make_random_tensor(device: str, *shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    return torch.randn(*shape, device=device, dtype=dtype)


def build_add_problem(device: str, n: int) -> Problem:
    element_count = 2 * n * n
    x, y, out = (make_random_tensor(device, element_count, dtype=torch.float32) for _ in range(3))
    return Problem(
        lambda: standard.add[(triton.cdiv(element_count, 1024),)](x, y, out, element_count, 1024), out, lambda: x + y
    )


def build_scale_in_place_problem(device: str, n: int) -> Problem:
    element_count = 4 * n * n
    x = make_random_tensor(device, element_count)
    return Problem(
        lambda: standard.scale_in_place[(triton.cdiv(element_count, 2048),)](x, element_count, 2048), x, lambda: -x
    )


def build_softmax_problem(device: str, n: int) -> Problem:
    x = make_random_tensor(device, 2 * n, n)
    out = make_random_tensor(device, 2 * n, n)
    block = triton.next_power_of_2(n)
    return Problem(lambda: standard.softmax[(2 * n,)](x, out, n, block, num_warps=8), out, lambda: x.softmax(1))


def build_locked_sum_problem(device: str, n: int) -> Problem:
    group_count, column_count = n // 32, n // 2
    x = make_random_tensor(device, n, column_count, dtype=torch.float32)
    sums = torch.zeros(group_count, column_count, device=device)
    locks, block = torch.zeros(group_count, dtype=torch.int32, device=device), triton.next_power_of_2(column_count)
    return Problem(
        lambda: standard.locked_sum[(n,)](x, sums, locks, column_count, group_count, block),
        sums,
        lambda: sums + x.view(-1, group_count, column_count).sum(0),
    )


def _build_matmul_problem(
    device: str, n: int, launch: Callable[..., Any], make_argument: Callable[[torch.Tensor, list[int]], Any]
) -> Problem:
    a, b, c = (make_random_tensor(device, n, n) for _ in range(3))
    operands = make_argument(a, [128, 64]), make_argument(b, [64, 128]), make_argument(c, [128, 128])
    return Problem(lambda: launch(*operands), c, lambda: a.float() @ b.float())


def build_matmul_ptr_problem(device: str, n: int) -> Problem:
    kernel = standard.matmul_ptr[(triton.cdiv(n, 128),) * 2]
    return _build_matmul_problem(
        device, n, lambda *operands: kernel(*operands, n, n, n, 128, 128, 64, num_warps=8, num_stages=3), lambda t, _: t
    )


def build_matmul_tma_problem(device: str, n: int) -> Problem:
    kernel = standard.matmul_tma[(132,)]

    def launch(*operands: Any) -> Any:
        return kernel(*operands, n, n, n, 128, 128, 64, 132, num_warps=8, num_stages=3)

    return _build_matmul_problem(device, n, launch, TensorDescriptor.from_tensor)


def build_matmul_specialized_problem(device: str, n: int) -> Problem:
    kernel = standard.matmul_specialized[(triton.cdiv(n, 128),) * 2]

    def make_descriptor(tensor: torch.Tensor, block: list[int]) -> Any:
        return GluonDescriptor.from_tensor(tensor, block, gl.NVMMASharedLayout.get_default_for(block, gl.float16))

    return _build_matmul_problem(device, n, lambda *operands: kernel(*operands, n, 4, num_warps=8), make_descriptor)


def build_attention_problem(device: str, n: int) -> Problem:
    head_count = n // 128
    q, k, v, out = (make_random_tensor(device, head_count, n, 64) for _ in range(4))

    def launch() -> Any:
        return standard.attention[(n // 128, head_count)](q, k, v, out, n, 64, 128, 64, num_warps=8, num_stages=3)

    return Problem(
        launch, out[-1], lambda: (q[-1].float() @ k[-1].float().T * 0.18 * math.log(2)).softmax(1) @ v[-1].float()
    )


PROBLEMS: dict[str, Callable[[str, int], Problem]] = {
    "add": build_add_problem,
    "scale_in_place": build_scale_in_place_problem,
    "softmax": build_softmax_problem,
    "locked_sum": build_locked_sum_problem,
    "matmul_ptr": build_matmul_ptr_problem,
    "matmul_tma": build_matmul_tma_problem,
    "attention": build_attention_problem,
    "matmul_specialized": build_matmul_specialized_problem,
}
