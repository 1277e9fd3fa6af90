"""Uninitialized tensors that an operator allocates internally."""

import contextlib

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from tritonkit.tests.faults.harness import assert_named_fault
from tritonkit.tests.faults.uninitialized_test import KIND, copy_prefix


@torch.library.custom_op("operator_allocations_test::copy_scratch", mutates_args=())
def copy_scratch(x: torch.Tensor) -> torch.Tensor:
    copy_prefix[(1,)](torch.empty_like(x), out := torch.zeros_like(x), 1024)
    return out


class WrapperTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return function(*tree_map_only(cls, lambda wrapper: wrapper.inner, args), **kwargs or {})


def test_an_argument_is_a_tensor_subclass(backend):
    x = WrapperTensor(backend.zeros(1024))
    with backend.check() as report:
        copy_scratch(x)
    assert_named_fault(report, "uninitialized", KIND, copy_prefix)


@pytest.mark.parametrize("exits_first", [False, True])
def test_a_dispatch_mode_was_entered_before_the_check(cpu, exits_first):
    with contextlib.ExitStack() as stack:
        counter = stack.enter_context(FlopCounterMode(display=False))
        with cpu.check() as report:
            copy_scratch(torch.ones(1024, 1) @ torch.ones(1, 1))
            if exits_first:
                stack.close()
    assert_named_fault(report, "uninitialized", KIND, copy_prefix)
    assert (counter.get_total_flops(), torch._C._len_torch_dispatch_stack()) == (2048, 0)


def test_an_operator_written_in_cpp(cpu):
    weights = torch.rand(4, 8)
    expected = torch.ops.quantized.embedding_bag_byte_unpack(
        packed := torch.ops.quantized.embedding_bag_byte_prepack(weights)
    )
    with cpu.check():
        actual = torch.ops.quantized.embedding_bag_byte_unpack(packed)
    assert torch.equal(actual, expected)
    assert hasattr(actual.untyped_storage(), "_tritonkit_poison_state")
