"""Correct kernels compute the expected results and produce no finding."""

import pytest

from tritonkit.tools.bench.workloads.problems import PROBLEMS


@pytest.mark.parametrize("name", PROBLEMS)
def test_workload(backend, name):
    with backend.check_clean():
        PROBLEMS[name](backend.device, 256).launch_and_verify()


@pytest.mark.parametrize("target", ["sm_80", "sm_100", "sm_120"])
@pytest.mark.parametrize("name", ["matmul_ptr", "matmul_tma", "attention"])
def test_other_targets(cpu, name, target):
    with cpu.check_clean(target):
        PROBLEMS[name]("cpu", 256).launch_and_verify()
