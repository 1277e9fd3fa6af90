"""Tests of the proofs about addresses that divide an index into digits, against the addresses that NumPy computes."""

import collections
import random

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.integer.intervals import IntervalAnalysis
from tritonkit.compiler.analysis.integer.strides import is_surjective, prove_injection
from tritonkit.compiler.analysis.memory_accesses import find_accesses
from tritonkit.tests.support.capturing import capture_launch

BLOCK = 8
PARAMETERS = "step shift count low middle high low_stride middle_stride high_stride".split()


@triton.jit(do_not_specialize=PARAMETERS)
def store_digits(
    out, step, shift, count, low, middle, high, low_stride, middle_stride, high_stride, FORM: tl.constexpr
):
    x = tl.program_id(0) * step + tl.arange(0, 8) - shift
    mask = x < count
    if FORM == "quotient first":
        middle_digit = x // low % middle
    elif FORM == "remainder first":
        middle_digit = x % (low * middle) // low
    else:
        middle_digit, mask = x // low % middle, mask & (x >= 0)
    tl.store(out + x % low * low_stride + middle_digit * middle_stride + x // high * high_stride, 1, mask)


def compute_offsets(form, program_count, step, shift, count, low, middle, high, *strides):
    """Return the program and the offset of each active element."""
    programs, indices = np.indices((program_count, BLOCK))
    x = programs * step + indices - shift
    mask = (x < count) & ((x >= 0) | (form != "lower bound"))

    def divide(dividend, divisor):
        return np.sign(dividend) * (abs(dividend) // divisor)

    middle_digit = np.fmod(divide(x, low), middle)
    return programs[mask], np.tensordot(strides, [np.fmod(x, low), middle_digit, divide(x, high)], 1)[mask]


def choose_arguments(generator):
    """Return the arguments of a permutation of three dimensions, with some padded or replaced by a near miss."""

    def perturb(value):
        return value if generator.random() < 0.9 else value + generator.choice([-1, 1, 2])

    sizes, strides, stride = [generator.randint(2, 5) for _ in range(3)], [0] * 3, 1
    for dim in generator.sample(range(3), 3):
        strides[dim] = perturb(stride)
        stride = strides[dim] * sizes[dim]
    low, middle, count = *sizes[:2], perturb(int(np.prod(sizes)))
    arguments = perturb(BLOCK), perturb(0), count, low, middle, perturb(low * middle), *strides
    return max(perturb(triton.cdiv(count, BLOCK)), 1), arguments


def are_distinct(values):
    return len(set(values)) == len(values)


@pytest.mark.parametrize("form", ["quotient first", "remainder first", "lower bound"])
def test_proofs_are_sound_and_cover_most_permutations(form):
    launch = capture_launch(lambda: store_digits[(1,)](torch.zeros(1, dtype=torch.int8), *[1] * len(PARAMETERS), form))
    flow, (access,) = Flow(launch.kernel.module), find_accesses(launch.kernel.module)
    generator, outcomes = random.Random(0), collections.defaultdict(collections.Counter)
    for _ in range(1000):
        program_count, arguments = choose_arguments(generator)
        grid, (programs, offsets) = (program_count, 1, 1), compute_offsets(form, program_count, *arguments)
        intervals, size = IntervalAnalysis(flow, [None, *arguments], grid), int(offsets.max()) + 1
        results = {
            "grid": (prove_injection(flow, intervals, [access], grid), are_distinct(offsets)),
            "program": (prove_injection(flow, intervals, [access]), are_distinct(programs * 10**6 + offsets)),
            "coverage": (is_surjective(flow, intervals, access, grid, size), set(offsets) >= set(range(size))),
        }
        for query, (proof, is_true) in results.items():
            assert is_true or not proof, (query, grid, arguments)
            outcomes[query][bool(proof), is_true] += 1
    for counts in outcomes.values():
        assert counts[True, True] > counts[False, True] and counts[False, False] >= 30, outcomes
