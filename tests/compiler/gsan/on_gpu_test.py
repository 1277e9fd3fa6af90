"""Behavior specific to the GPU backend: its buffers, its streams, and Triton's caches."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.tools.bench.workloads.problems import PROBLEMS

pytestmark = pytest.mark.gpu


@triton.jit
def scatter_program_id(out, row_indices, BLOCK: tl.constexpr):
    tl.store(out + tl.load(row_indices + tl.program_id(0)) * BLOCK + tl.arange(0, BLOCK), tl.program_id(0))


def test_finding_names_the_arguments_of_its_own_launch(gpu):
    row_indices = gpu.tensor([0, 1])
    with gpu.check() as report:
        for launch_index in range(2500):  # More than MAX_PENDING_LAUNCHES.
            scatter_program_id[(2,)](gpu.zeros(1 if launch_index == 1500 else 2, 16), row_indices, 16)
    assert [(f.count, f.accesses[0].index) for f in report.findings] == [(16, (1, 0))]


def test_streams_have_their_own_shadows(gpu):
    row_indices, outs = gpu.tensor(range(4096)), [gpu.zeros(4096, 512) for _ in range(2)]
    orders, streams = [row_indices, row_indices.flip(0)], [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()
    with gpu.check_clean():
        for launch_index in range(40):
            with torch.cuda.stream(streams[launch_index % 2]):
                scatter_program_id[(4096,)](outs[launch_index % 2], orders[launch_index % 2], 512)


def test_replays_of_a_graph_captured_earlier_are_unchecked(gpu):
    out, row_indices, graphs = gpu.zeros(2, 16), gpu.tensor([0, 1]), [torch.cuda.CUDAGraph() for _ in range(3)]
    scatter_program_id[(2,)](out, row_indices, 16)
    with torch.cuda.graph(graphs[0]):
        scatter_program_id[(2,)](out, row_indices, 16)
    with gpu.check():
        with torch.cuda.graph(graphs[1]):
            scatter_program_id[(2,)](out, row_indices, 16)
        with torch.cuda.graph(graphs[2]):
            out.zero_()
    for graph, expected in zip(graphs, (["a CUDA graph"], [], []), strict=True):
        with gpu.check() as report:
            graph.replay()
        assert [item.kernel for item in report.unchecked] == expected


def test_failed_assertion_is_reported_although_it_destroys_the_context(tmp_path):
    script = tmp_path / "assertion.py"
    script.write_text(
        textwrap.dedent("""
            import torch, triton, triton.language as tl

            @triton.jit(debug=True)
            def require_positive(x):
                tl.device_assert(tl.load(x + tl.arange(0, 256)) > 0, "x must be positive")

            require_positive[(9,)](torch.zeros(256, device="cuda"))
            torch.cuda.synchronize()
        """)
    )
    process = subprocess.run([sys.executable, "-m", "tritonkit", "check", script], capture_output=True, text=True)
    assert (process.returncode, f"{script}:6" in process.stderr) == (66, True)
    assert "tritonkit: 1 error in 1 launch\n" in process.stderr  # The driver prints its own messages at exit.


def test_another_target_runs_device_tensors_on_the_cpu(gpu):
    problem = PROBLEMS["matmul_ptr"]("cuda", 128)
    with gpu.check_clean("sm_80" if torch.cuda.get_device_capability() != (8, 0) else "sm_90"):
        problem.launch_and_verify()
    assert len(gpu.launches) == 1
    problem.output.zero_()
    problem.launch_and_verify()


def test_launcher_obtained_before_the_check_is_unchecked(gpu):
    out, row_indices = gpu.zeros(2, 16), gpu.tensor([0, 1])
    kernel = scatter_program_id[(2,)](out, row_indices, 16)
    launcher = kernel.run
    with gpu.check() as report:
        launcher(2, 1, 1, 0, kernel.function, kernel.packed_metadata, None, None, None, out, row_indices, 16)
    assert len(report.unchecked) == 1


def test_inductor_kernels_are_checked(gpu):
    x = gpu.randn(100, 77)
    with gpu.check_clean():
        result = torch.compile(lambda x: (x.softmax(1) + 1).sum(0), options={"compile_threads": 1})(x)
    torch.testing.assert_close(result, (x.softmax(1) + 1).sum(0))


def test_finding_survives_loss_of_the_cuda_context(tmp_path):
    script = tmp_path / "crash.py"
    script.write_text(
        textwrap.dedent("""
            import torch, triton, triton.language as tl

            @triton.jit
            def store_out_of_bounds(x):
                tl.store(x + 9, 1)

            x = torch.zeros(4, device="cuda")
            store_out_of_bounds[(1,)](x)
            x[torch.tensor([99], device="cuda")].cpu()
        """)
    )
    process = subprocess.run(
        [sys.executable, "-m", "tritonkit", "check", script], capture_output=True, text=True, env=os.environ
    )
    assert process.returncode == 66, process.stderr
    assert "store of x[9]" in process.stderr
