"""Findings describe the launches that produced them."""

import dataclasses
import gc
import inspect
import json
import weakref

import numpy as np
import torch
import triton
import triton.language as tl

from tritonkit.compiler.findings.records import Frame, TensorRecord
from tritonkit.compiler.findings.report import Report
from tritonkit.compiler.findings.text import render_report


@triton.jit
def fill(out, value, count, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, value, i < count)


def get_next_frame():
    caller = inspect.currentframe().f_back
    return Frame(__file__, caller.f_lineno + 1, caller.f_code.co_name)


def launch_fill(out, count):
    fill[(2,)](out, float("inf"), count, 64)


def test_a_finding_describes_its_own_launch(backend):
    with backend.check() as report:
        allocation = get_next_frame()
        out = torch.zeros(10, 10, device=backend.device)
        launch_fill(out, 100)
        caller = get_next_frame()
        launch_fill(out.T, 101)
        launch_fill(out, 99)
    ((launch,),) = (finding.launches for finding in report.findings)
    assert (launch.kernel, launch.number, launch.replay, launch.grid) == ("fill", 2, None, (2, 1, 1))
    assert (launch.stack[0].function, launch.stack[1:]) == ("launch_fill", (caller,))
    assert launch.scalars == {"value": "inf", "count": 101, "BLOCK": 64}
    assert launch.tensors == {"out": TensorRecord("float32", (10, 10), (1, 10), allocation)}
    text = render_report(report)
    assert "launch 2: grid (2, 1, 1), value=inf, count=101, BLOCK=64\n" in text
    assert "out: float32, shape (10, 10), strides (1, 10), allocated at " in text
    assert f"launch_context_test.py:{caller.line} in {caller.function}\n" in text


def test_each_call_site_is_listed_once_and_survives_json(backend):
    out = backend.zeros(100)
    with backend.check() as report:
        for _ in range(3):
            launch_fill(out, 101)
            launch_fill(out, 102)
    (finding,) = report.findings
    assert [(launch.number, launch.scalars["count"]) for launch in finding.launches] == [(1, 101), (2, 102)]
    parsed = Report()
    parsed.merge_document(json.loads(report.to_json()))
    assert parsed.findings[0].launches == finding.launches


def test_a_pending_launch_keeps_no_tensor_alive(backend):
    with backend.check() as report:
        launch_fill(backend.zeros(100), 101)  # Compilation leaves reference cycles.
        out = backend.zeros(100)
        launch_fill(out, 101)
        backend.launches.clear()
        storage = weakref.ref(out.untyped_storage())
        del out
        gc.collect()
        assert storage() is None
    assert report.errors


@triton.jit
def fill_pair(pair, value):
    tl.store(pair[0] + pair[1], value)


def test_tuple_arguments_are_named_by_index(cpu):
    with cpu.check() as report:
        fill_pair[(1,)]((cpu.zeros(4), 5), np.float64(2))
    (launch,) = report.findings[0].launches
    assert (launch.scalars, list(launch.tensors)) == ({"pair[1]": 5, "value": 2.0}, ["pair[0]"])


@dataclasses.dataclass(frozen=True)
class TileOptions:
    block_shape: int


@triton.jit
def fill_tile(out, OPTIONS: tl.constexpr):
    tl.store(out + tl.arange(0, OPTIONS.block_shape), 1.0)


def test_a_constexpr_object_is_shown_as_text(cpu):
    with cpu.check() as report:
        fill_tile[(1,)](cpu.zeros(3), TileOptions(4))
    assert report.findings[0].launches[0].scalars == {"OPTIONS": "TileOptions(block_shape=4)"}
