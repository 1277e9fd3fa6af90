"""Decoding of totals and timelines from buffers that were recorded on an H100."""

import numpy as np
import pytest

from tritonkit.compiler.proton.recording import Recording
from tritonkit.compiler.proton.scopes import END_TIME_WORD, START_TIME_WORD, TAG_SHIFT
from tritonkit.tests.compiler.proton.offline import add_recording, load_profile, load_recording


def get_slices(kernel, name):
    return kernel.timeline[kernel.timeline["scope"] == kernel.scopes.index(kernel.scope(name))]


@pytest.mark.parametrize("name", ["delays", "delays_dropped"])
def test_totals_do_not_depend_on_the_records(name):
    kernel = load_profile(name)
    assert {scope.name: scope.calls for scope in kernel.scopes} == {
        "delays": 6,
        "outer": 6,
        "short": 16,
        "long": 16,
        "empty": 4,
    }
    per_call = [kernel.scope(name).cycles / 16 for name in ("short", "long")]
    assert per_call == pytest.approx([20_000, 60_000], rel=0.005)
    assert kernel.scope("long").share == pytest.approx(0.75, abs=0.01)
    assert kernel.scope("outer").least < 1000 < 320_000 < kernel.scope("outer").most  # One program returns early.


def test_dropped_records_are_counted():
    complete, truncated = load_profile("delays"), load_profile("delays_dropped")
    assert [(kernel.records, kernel.dropped, len(get_slices(kernel, "long"))) for kernel in (complete, truncated)] == [
        (48, 0, 16),
        (48, 24, 8),
    ]


def test_multiprocessors_share_one_time_base():
    kernel = load_profile("delays")
    roots = get_slices(kernel, "delays")
    assert len(set(roots["sm"])) == 3
    assert np.ptp(roots["start"]) < 2000
    assert (roots["start"] + roots["duration"]).max() - roots["start"].min() == pytest.approx(
        kernel.nanoseconds, rel=0.01
    )
    assert get_slices(kernel, "long")["duration"].mean() / get_slices(kernel, "short")[
        "duration"
    ].mean() == pytest.approx(3, rel=0.01)


def test_each_block_has_a_span_even_if_its_slices_are_dropped():
    accumulator, recording = load_recording("delays")
    add_recording(accumulator, recording)
    spans, roots = accumulator.build_profile(max_slices=1).block_spans, get_slices(load_profile("delays"), "delays")
    assert set(zip(spans["program"], spans["sm"], strict=True)) == set(zip(roots["program"], roots["sm"], strict=True))
    longest = [roots["duration"][roots["program"] == program].max() for program in spans["program"]]
    np.testing.assert_allclose(spans["duration"], longest, atol=1000)


def test_clocks_may_wrap_during_a_launch():
    accumulator, (shape, rows) = load_recording("delays")
    schema, clock_mask = accumulator._prepared_kernel.schema, (1 << TAG_SHIFT) - 1
    reading_words = [point.word for point in schema.points if not point.is_repeated]
    wrapped, cycle_offset = rows.clone(), -int(rows[0, reading_words[0]]) - 100_000
    wrapped[:, reading_words] += cycle_offset * (rows[:, reading_words] != 0)
    records = wrapped[:, schema.summary_words :]
    records[:] = records & ~clock_mask | (records + cycle_offset) & clock_mask
    time_offset = -int(rows[0, START_TIME_WORD] & clock_mask) - 50_000
    wrapped[:, START_TIME_WORD] = (
        rows[:, START_TIME_WORD] & ~clock_mask | (rows[:, START_TIME_WORD] + time_offset) & clock_mask
    )
    wrapped[:, END_TIME_WORD] += time_offset
    add_recording(accumulator, Recording(shape, wrapped))
    kernel, reference = accumulator.build_profile(10_000), load_profile("delays")
    assert wrapped[0, reading_words[0]] < 0 < wrapped[0, reading_words[-1]] + wrapped[0, reading_words[-2]]
    assert kernel == reference
    np.testing.assert_allclose(kernel.timeline["duration"], reference.timeline["duration"])


def test_each_partition_is_attributed_to_its_own_warps():
    kernel = load_profile("specialized")
    consumers, (producer,) = (set(get_slices(kernel, name)["warp"]) for name in ("mma", "wait_empty"))
    assert (consumers, producer in range(8, 12)) == (set(range(8)), True)
    assert [kernel.scope(name).calls for name in ("mma", "wait_empty", "partition 1")] == [4 * 8 * 4, 4 * 4, 4]


def test_totals_accumulate_over_launches_and_the_timeline_is_bounded():
    accumulator, recording = load_recording("delays")
    for _ in range(10):
        add_recording(accumulator, recording)
    kernel, single_launch = accumulator.build_profile(max_slices=40), load_profile("delays")
    assert (kernel.launches, kernel.scope("long").calls) == (10, 160)
    assert kernel.nanoseconds == 10 * single_launch.nanoseconds
    assert kernel.scope("long").most == single_launch.scope("long").most
    assert 0 < len(kernel.timeline) <= 40 < len(single_launch.timeline)
    assert kernel.timeline_warps[0] < kernel.timeline_warps[1] == 6


def test_rows_of_several_programs_form_one_launch():
    accumulator, (shape, rows) = load_recording("delays")
    add_recording(accumulator, Recording(shape, rows.repeat_interleave(100, 0)))
    (scopes, counts), reference = accumulator.totals.read_results(), load_profile("delays")
    assert counts == {"records": 4800, "dropped": 0, "nanoseconds": reference.nanoseconds, "launches": 1}
    assert [(scope.calls, scope.least, scope.most) for scope in scopes] == [
        (100 * scope.calls, scope.least, scope.most) for scope in reference.scopes
    ]
