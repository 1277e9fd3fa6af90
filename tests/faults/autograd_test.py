"""Launches that overwrite a tensor which autograd saved, or a gradient which another node still reads.

Each case also compares its gradient with a run that overwrites nothing, so a finding means a wrong gradient.
"""

import pytest
import torch
import triton
import triton.language as tl
from torch.utils.checkpoint import checkpoint

from tritonkit.tests.faults.harness import find_marked_lines


@triton.jit
def multiply_elements(x, y, out):
    i = tl.arange(0, 64)
    tl.store(out + i, tl.load(x + i) * tl.load(y + i))  # fault


def multiply(x, y, out):
    multiply_elements[(1,)](x, y, out)
    return out


def scale(x, is_in_place):
    return multiply(x, torch.full_like(x, 3), x.detach() if is_in_place else torch.empty_like(x))


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, is_in_place, x):
        context.is_in_place = is_in_place
        return 3 * x

    @staticmethod
    def backward(context, gradient):
        return None, scale(gradient, context.is_in_place)


class Square(torch.autograd.Function):
    """Its backward step may store the gradient over the saved input."""

    @staticmethod
    def forward(context, is_in_place, x):
        context.is_in_place = is_in_place
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return None, 2 * multiply(x, gradient, x.detach() if context.is_in_place else torch.empty_like(x))


class SaveThenFill(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(derivative := torch.empty_like(x))
        multiply(x, torch.full_like(x, 2), derivative)
        return x * x

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0]


def overwrite_after(function):
    def compute(x, is_in_place):
        y = function(hidden := x + 1)
        scale(hidden, is_in_place)
        return y

    return compute


def overwrite_half(half):
    def compute(x, is_in_place):
        halves = torch.stack([x, x])
        y = halves[0].sin()
        scale(halves[half], is_in_place)
        return y

    return compute


def overwrite_before(x, is_in_place):
    hidden = torch.ones_like(x)
    _ = x * hidden
    return x * scale(hidden, is_in_place)


def run_twice(x, is_in_place):
    y = Square.apply(is_in_place, x + 1)
    y.backward(torch.full_like(y, 2), retain_graph=True)
    return y


def concatenate(x, is_in_place):
    first, second = torch.cat([x.sin(), ScaleGradient.apply(is_in_place, x)]).mul(2).chunk(2)
    return first * second


def add_residual(compute_branch):
    return lambda x, is_in_place: (hidden := x.sin()) + compute_branch(hidden, is_in_place)


FAULTY = {
    "builtin_node": overwrite_after(torch.sin),
    "custom_node": overwrite_after(lambda x: Square.apply(False, x)),
    "checkpoint_input": overwrite_after(lambda x: checkpoint(lambda y: (2 * y).sin(), x, use_reentrant=False)),
    "reentrant_checkpoint_input": overwrite_after(lambda x: checkpoint(torch.sin, x, use_reentrant=True)),
    "inside_checkpoint": lambda x, is_in_place: checkpoint(
        lambda y: x * scale(y, is_in_place), torch.ones_like(x), use_reentrant=False
    ),
    "compiled_node": overwrite_after(lambda x: torch.compile(torch.sin, backend="aot_eager")(x)),
    "saved_half": overwrite_half(0),
    "saved_by_two_nodes": lambda x, is_in_place: Square.apply(is_in_place, x.exp()),
    "retained_graph": run_twice,
    "other_branch": lambda x, is_in_place: x.sin() + ScaleGradient.apply(is_in_place, x),
    "residual": add_residual(lambda x, is_in_place: ScaleGradient.apply(is_in_place, x)),
    "residual_of_block": add_residual(lambda x, is_in_place: ScaleGradient.apply(is_in_place, x.cos()).view(64)),
}
CORRECT = {
    "not_saved": overwrite_after(lambda x: 2 * x),
    "unused_node": overwrite_after(lambda x: (x.sin(), x + 1)[1]),
    "other_half": overwrite_half(1),
    "saved_afterwards": overwrite_before,
    "own_saved_tensor": lambda x, is_in_place: Square.apply(is_in_place, x + 1),
    "own_forward_step": lambda x, _: SaveThenFill.apply(x),
    "recomputed": lambda x, is_in_place: checkpoint(Square.apply, is_in_place, x + 1, use_reentrant=False),
    "checkpoint_intermediate": lambda x, is_in_place: checkpoint(
        lambda y: y * scale(y + 1, is_in_place), x, use_reentrant=False
    ),
    "chain": lambda x, is_in_place: ScaleGradient.apply(is_in_place, ScaleGradient.apply(is_in_place, x).view(64)),
    "fan_out": lambda x, is_in_place: ScaleGradient.apply(is_in_place, (y := x.sin()) + y.cos() + x + x),
    "repeated_input": lambda x, is_in_place: ScaleGradient.apply(is_in_place, x + x),
    "inner_block": add_residual(lambda x, is_in_place: ScaleGradient.apply(is_in_place, x).cos()),
    "other_branch_first": lambda x, is_in_place: ScaleGradient.apply(is_in_place, x) + x.sin(),
    "concatenation": concatenate,
}


@pytest.mark.parametrize("name", [*FAULTY, *CORRECT])
@pytest.mark.parametrize("backend_name", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_finding_means_a_wrong_gradient(request, backend_name, name):
    backend, gradients = request.getfixturevalue(backend_name), []
    for is_in_place in (False, True):
        x = torch.linspace(0, 1, 64, device=backend.device, requires_grad=True)
        with backend.check() as report:
            (FAULTY | CORRECT)[name](x, is_in_place).backward(torch.linspace(1, 2, 64, device=backend.device))
        gradients.append(x.grad)
        expected_kinds = ["saved-tensor-overwrite"] * (is_in_place and name in FAULTY)
        assert ([finding.kind for finding in report.findings], report.unchecked) == (expected_kinds, [])
    assert torch.allclose(*gradients) == (name in CORRECT)
    for finding in report.findings:
        assert {finding.accesses[0].line} == find_marked_lines(multiply_elements)
        assert finding.launches[0].stack[0].function == "multiply"
