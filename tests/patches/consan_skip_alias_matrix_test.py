"""A buffer that overlaps no other is checked only against itself. If no buffers overlap, there is no alias matrix."""

import contextlib

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from tritonkit.compiler.compat.gluon import copy_async
from tritonkit.compiler.consan.checker import check_launch, get_checker_future
from tritonkit.compiler.consan.options import Options
from tritonkit.compiler.consan.replay_checker import ReplayChecker
from tritonkit.compiler.errors import KernelFailed
from tritonkit.compiler.ir.printer import to_text
from tritonkit.tests.compiler.consan import mutants
from tritonkit.tests.patches.golden import assert_golden
from tritonkit.tests.support.capturing import capture_launch
from tritonkit.tools.bench.workloads import problems, specialized


@gluon.jit
def copy_through_two_buffers(source, out, OVERLAP: gl.constexpr, WAIT: gl.constexpr):
    """Copy through two buffers. With `OVERLAP` their live ranges are disjoint, so they get the same offset."""
    i = gl.arange(0, 512, gl.BlockedLayout([4], [32], [4], [0]))
    shared_layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    first = gl.allocate_shared_memory(gl.float32, [512], shared_layout)
    copy_async(first, source + i)
    async_copy.commit_group()
    if WAIT:
        async_copy.wait_group(0)
    second = gl.allocate_shared_memory(gl.float32, [512], shared_layout, gl.load(source + i))
    gl.store(out + i, second.load(i.type.layout))
    if not OVERLAP:
        async_copy.wait_group(0)
        gl.store(out + 512 + i, first.load(i.type.layout))


def capture_copy_launch(overlap, wait=True):
    return capture_launch(lambda: copy_through_two_buffers[(1,)](torch.zeros(512), torch.zeros(1024), overlap, wait))


def collect_findings(launch, skip):
    findings = []
    with contextlib.suppress(KernelFailed):
        check_launch(launch, get_checker_future(launch.kernel, Options(skip)), findings.append)
    return findings


@pytest.mark.parametrize("skip", [True, False], ids=["on", "off"])
@pytest.mark.parametrize("buffers", ["disjoint", "overlapping"])
def test_golden_ir(request, buffers, skip):
    """The golden ends with the byte range and the alias row that the replay uses for each buffer."""
    checker = ReplayChecker(capture_copy_launch(buffers == "overlapping").kernel, Options(skip))
    text = to_text(checker.module, locations=False).rstrip() + "\n"
    for buffer, row in zip(checker.buffers, checker.alias_rows, strict=True):
        aliases = f", aliases {list(map(int, row))}" if row else ""
        text += f"// {buffer.name}: {buffer.space} {buffer.start}..{buffer.end}{aliases}\n"
    assert ("aliases" in text) is (buffers == "overlapping" or not skip)
    assert_golden(request, f"consan_{buffers}_skip_{'on' if skip else 'off'}", text)


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("overlap", [True, False])
def test_race_through_reused_memory_is_found_with_and_without_skipping(overlap, wait):
    on, off = (collect_findings(capture_copy_launch(overlap, wait), skip) for skip in (True, False))
    assert on == off
    assert {finding.kind for finding in on} == ({"shared-race"} if overlap and not wait else set())


@pytest.mark.parametrize(
    "name", [name for name in mutants.generate_mutants() if "wait(" in name and name.endswith("removed")]
)
def test_equal_findings(name, tmp_path):
    launch = capture_launch(
        lambda: mutants.launch_kernel(mutants.load_mutant(name, tmp_path), mutants.get_kernel_name(name), "cpu")
    )
    assert collect_findings(launch, True) == collect_findings(launch, False) != []


@pytest.mark.parametrize(
    "launch_attention",
    [
        lambda: problems.build_attention_problem("cpu", 1024).launch(),
        lambda: mutants.launch_kernel(specialized, "attention", "cpu"),
    ],
    ids=["pipelined", "specialized"],
)
def test_threshold(launch_attention):
    launch = capture_launch(launch_attention)
    on, off = (ReplayChecker(launch.kernel, Options(skip)) for skip in (True, False))
    for checker in (on, off):
        assert checker.check_shared_memory(launch.kernel.signature.flatten_arguments(launch.args), launch.grid) == (
            [],
            False,
        )
    assert on.total_cost.access_count == off.total_cost.access_count
    assert 0 < on.total_cost.comparison_count <= 0.85 * off.total_cost.comparison_count
