"""A replay must not take its control flow from values that a transfer has since overwritten."""

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from tritonkit.compiler.compat.gluon import copy_async
from tritonkit.compiler.consan.checker import check_launch, get_checker_future
from tritonkit.compiler.consan.options import Options
from tritonkit.tests.support.capturing import capture_launch


@gluon.jit
def fill_selected_stage(stage_indices, out, IS_COPIED_LAST: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    shared_layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    offsets = gl.arange(0, 128, layout)
    selector = gl.allocate_shared_memory(gl.int32, [128], shared_layout, offsets * 0)
    stages = gl.allocate_shared_memory(gl.int32, [2, 128], shared_layout)
    copy_async(selector, stage_indices + offsets)
    async_copy.commit_group()
    async_copy.wait_group(0)
    if not IS_COPIED_LAST:
        selector.store(offsets * 0)
    stages.index(gl.max(selector.load(layout))).store(offsets)
    gl.store(out + offsets, stages.index(0).load(layout))


@pytest.mark.parametrize("is_copied_last", [False, True])
def test_control_flow_from_an_overwritten_buffer_is_unchecked(is_copied_last):
    indices, diagnostics = torch.full((128,), 5, dtype=torch.int32), []
    launch = capture_launch(lambda: fill_selected_stage[(1,)](indices, indices.clone(), is_copied_last))
    check_launch(launch, get_checker_future(launch.kernel, Options()), diagnostics.append)
    assert ["copied into shared memory" in item.reason for item in diagnostics] == [True] * is_copied_last
