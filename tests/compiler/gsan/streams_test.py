"""Tests of `StreamChecker`. The launches run on the CPU, and each test assigns them to streams explicitly."""

import gc

import pytest
import torch

from tritonkit.compiler.findings.records import Finding, UncheckedItem
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.options import Options
from tritonkit.compiler.gsan.streams.stream_tracker import StreamChecker, TorchOperation
from tritonkit.compiler.happens_before.streams import MAX_USES
from tritonkit.tests.faults.streams_test import N, produce_buffer


@pytest.fixture
def diagnostics():
    return []


@pytest.fixture
def checker(diagnostics):
    return StreamChecker(diagnostics.append)


@pytest.fixture
def launch_writer(cpu, checker):
    def launch_on_stream(stream, x, first=0, step=1):
        with cpu.check():
            produce_buffer[(4,)](x, first, step)
        launch = cpu.launches.pop()
        launch_info = LaunchInfo.from_launch(launch, Options())
        checker.record_launch(launch_info, {0: x.untyped_storage()}, stream, is_dependent=False)

    return launch_on_stream


@pytest.mark.parametrize(
    ("sync_calls", "is_race"),
    [
        ([], True),
        ([("record_event", 1, "a"), ("wait_event", 1, "b")], False),
        ([("record_event", 1, "b"), ("wait_event", 1, "a")], True),
        ([("record_event", 1, "a"), ("wait_event", 1, "c"), ("record_event", 2, "c"), ("wait_event", 2, "b")], False),
        ([("record_event", 1, "a"), ("synchronize_event", 1)], False),
        ([("synchronize_stream", "c")], True),
        ([("synchronize_all",)], False),
    ],
)
def test_events_and_synchronization_order_streams(checker, launch_writer, diagnostics, sync_calls, is_race):
    launch_writer("a", x := torch.zeros(N))
    for method, *args in sync_calls:
        getattr(checker.streams, method)(*args)
    checker.record_operation(checker.streams.enqueue_work("b"), TorchOperation("script.py", 1, "torch.sum"), [x])
    assert [[access.op for access in finding.accesses] for finding in diagnostics] == [["store", "torch.sum"]] * is_race


@pytest.mark.parametrize(
    ("make_arguments", "expected"),
    [
        (lambda x: [(x[:N],), (x[N:],)], []),
        (lambda x: [(x,), (x, N)], []),
        (lambda x: [(x[0::2], 0, 2), (x[1::2], 0, 2)], []),
        (lambda x: [(x,), (x, N - 16)], [Finding]),
        (lambda x: [(x, 0, 2), (x, 0, 2)], [Finding]),
        (lambda x: [(x, 0, 2), (x, 1, 2)], [UncheckedItem]),
    ],
)
def test_only_overlapping_views_race(launch_writer, diagnostics, make_arguments, expected):
    for stream, view in zip("ab", make_arguments(torch.zeros(2 * N)), strict=True):
        launch_writer(stream, *view)
    assert [type(diagnostic) for diagnostic in diagnostics] == expected


@pytest.mark.parametrize("is_recorded", [False, True])
def test_reused_memory_races_without_record_stream(checker, launch_writer, diagnostics, is_recorded):
    memory = bytearray(4 * N)
    launch_writer("a", x := torch.frombuffer(memory, dtype=torch.float32))
    if is_recorded:
        checker.mark_reuse_deferred(x.untyped_storage())
    del x
    gc.collect()
    launch_writer("b", torch.frombuffer(memory, dtype=torch.float32))
    assert ["record_stream" in finding.message for finding in diagnostics] == [True] * (not is_recorded)


@pytest.mark.parametrize(("row", "expected"), [(0, [UncheckedItem]), (MAX_USES, [Finding]), (-1, [])])
def test_uses_above_max_uses_are_merged_and_reported_as_unchecked(checker, launch_writer, diagnostics, row, expected):
    x = torch.zeros(MAX_USES + 9, N)
    for view in x[:-1]:
        checker.record_operation(checker.streams.enqueue_work("a"), TorchOperation("script.py", 1, "torch.sum"), [view])
    launch_writer("b", x[row])
    assert [type(diagnostic) for diagnostic in diagnostics] == expected
