import pytest
import torch
import triton
import triton.language as tl

import tritonkit

ON_GPU = torch.cuda.is_available()


def fill_ones(out, COUNT: tl.constexpr):
    tl.static_assert(COUNT > 4)
    tl.store(out + tl.arange(0, COUNT), 1.0)


def increment_elements(x, out, COUNT: tl.constexpr):
    tl.store(out + tl.arange(0, COUNT), tl.load(x + tl.arange(0, COUNT)) + 1)


def test_one_candidate_that_updates_in_place_is_reported():
    tuner = triton.autotune([triton.Config({"COUNT": count}) for count in (4, 8)], [])(triton.jit(increment_elements))
    with tritonkit.check(quiet=True, one_candidate=True) as report:
        tuner[(1,)](x := torch.zeros(8, device="cuda"), x.view(8))
    assert [finding.kind for finding in report.findings] == ["autotune-mutation"]


@pytest.mark.parametrize(("one_candidate", "expected"), [(True, (1 + ON_GPU, [])), (False, (3, ["out-of-bounds"]))])
def test_only_the_first_candidate_that_compiles_is_checked(one_candidate, expected):
    tuner = triton.autotune([triton.Config({"COUNT": count}) for count in (4, 8, 16)], key=[])(triton.jit(fill_ones))
    with tritonkit.check(quiet=True, one_candidate=one_candidate, predict_overflow=False) as report:
        tuner[(1,)](out := torch.zeros(8, device="cuda"))
    assert (report.launches, [finding.kind for finding in report.findings]) == expected
    assert (out.tolist(), tuner.best_config.kwargs, tuner.cache) == ([1] * 8, {"COUNT": 8}, {})
