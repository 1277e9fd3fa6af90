"""Tritonkit flags every mutant that upstream's ConSan flags. Each additional mutant that it flags is explained."""

import contextlib
import json

import pytest
import torch
import triton

from tritonkit.compiler.consan.checker import check_launch, get_checker_future
from tritonkit.compiler.consan.options import Options
from tritonkit.compiler.errors import KernelFailed
from tritonkit.tests.compiler.consan.mutants import generate_mutants, get_kernel_name, launch_kernel, load_mutant
from tritonkit.tests.support.capturing import capture_launch
from tritonkit.tests.support.data import get_data_path
from tritonkit.tools.bench.workloads import specialized

UPSTREAM = json.loads(get_data_path("tests/compiler/consan/upstream.json").read_text())

# Upstream checks only the interleaving that occurred. These faults need a different, equally legal interleaving.
MISSED_BY_UPSTREAM = {
    # The producer calls `expect` for a stage before its previous transfer is known to be complete: an extra arrival.
    "_load_operands #0 mbarrier.wait(empty later": "barrier-misuse",
    "_load_ring #8 mbarrier.wait(empty later": "barrier-misuse",
    # The stage is released while a WGMMA may still read it.
    "_multiply #6 acc = hopper.warpgroup_mma_wait removed": "shared-race",
    "_multiply #6 acc = hopper.warpgroup_mma_wait later": "shared-race",
    "_attend #14 scores = hopper.warpgroup_mma_wait later": "shared-race",
    "_attend #18 acc = hopper.warpgroup_mma_wait later": "shared-race",
    # The result is copied out without waiting for it to be written.
    "_load_query_and_store_result #21 mbarrier.wait(whole removed": "shared-race",
}
if triton.__version__.startswith("3.6"):  # Triton 3.9 reinserts these fences during lowering.
    MISSED_BY_UPSTREAM |= {
        name: "missing-fence" for name in UPSTREAM if name.startswith(("_multiply #4", "_attend #16"))
    }
    del MISSED_BY_UPSTREAM["_attend #16 hopper.fence_async_shared() later"]  # It still precedes the WGMMA.


@pytest.mark.parametrize("kernel_name", ["matmul", "attention"])
def test_original_kernels_have_no_findings_and_correct_results(backend, kernel_name):
    with backend.check_clean():
        result, expected = launch_kernel(specialized, kernel_name, backend.device)
    torch.testing.assert_close(result, expected, atol=2e-2, rtol=1e-2)


def test_upstream_results_cover_every_mutant():
    assert list(UPSTREAM) == list(generate_mutants())
    assert {UPSTREAM[name] for name in MISSED_BY_UPSTREAM} == {"clean"}


@pytest.mark.parametrize("name", UPSTREAM)
def test_mutant_findings_match_upstream(name, tmp_path):
    kernels, findings = load_mutant(name, tmp_path), []
    with contextlib.suppress(KernelFailed):
        launch = capture_launch(lambda: launch_kernel(kernels, get_kernel_name(name), "cpu"))
        check_launch(launch, get_checker_future(launch.kernel, Options(prove_kernels=False)), findings.append)
    kinds = {finding.kind for finding in findings}
    assert bool(kinds) is (UPSTREAM[name] != "clean" or name in MISSED_BY_UPSTREAM)
    assert name not in MISSED_BY_UPSTREAM or MISSED_BY_UPSTREAM[name] in kinds
    assert ("deadlock" in kinds) is UPSTREAM[name].startswith("Deadlock")
    # The proof accepts no mutant that the replay rejects. It cannot relate the matmul's flat loop to its loop nest.
    future = get_checker_future(launch.kernel, Options())
    arguments = launch.kernel.signature.flatten_arguments(launch.args)
    is_proved = not future or future.result().is_proved(launch, arguments)
    assert is_proved is (not kinds and get_kernel_name(name) == "attention")
