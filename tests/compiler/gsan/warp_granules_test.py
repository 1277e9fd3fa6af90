"""Tests of granules that span several lanes: when they are used, and that they change no finding."""

import itertools
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritonkit.compiler.analysis.integer.guarded_cache import GuardedCache
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.plan import plan_instrumentation
from tritonkit.compiler.gsan.shadow.cells import GOLDEN_RATIO
from tritonkit.tests.support.backends import SHADOWED_OPTIONS, instrument_launch
from tritonkit.tests.support.capturing import capture_launch
from tritonkit.tests.support.tensors import create_aligned

ROWS, WIDTH = 32, 64


@triton.jit(do_not_specialize=["row_count"])
def scatter_rows(out, values, slots, stride, width, row_count, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    mask = (rows < row_count)[:, None] & (columns < width)
    tile = tl.load(values + rows[:, None] * WIDTH + columns)
    tl.store(out + tl.load(slots + rows)[:, None] * stride + columns, tile, mask)


_OUTPUT_BLOCK, _INPUTS = create_aligned("cpu", 1 << 14), (create_aligned("cpu", ROWS, WIDTH), torch.arange(ROWS))


def capture_scatter(stride=WIDTH, width=WIDTH, offset=0, row_count=ROWS):
    out = _OUTPUT_BLOCK[offset:][: ROWS * stride].view(ROWS, stride)
    arguments = out, *_INPUTS, stride, width, row_count, ROWS, WIDTH
    return capture_launch(lambda: scatter_rows[(1,)](*arguments))


@pytest.mark.parametrize(
    ("arguments", "granule_bytes"),
    [({}, 256), ({"stride": 96}, 128), ({"width": 48}, 64), ({"offset": 8}, 32), ({"offset": 4}, 16)],
    ids=str,
)
def test_granule_divides_every_boundary(arguments, granule_bytes):
    assert [each.spacing_bytes for each in instrument_launch(capture_scatter(**arguments))[1].shadows] == [
        granule_bytes
    ]


def test_guard_requires_only_the_divisors_that_the_granule_depends_on():
    cache = GuardedCache()

    def get_granule_bytes(**arguments):
        launch_info = LaunchInfo.from_launch(capture_scatter(**arguments), SHADOWED_OPTIONS)

        def plan_granule(values):
            return plan_instrumentation(launch_info.with_values(values), SHADOWED_OPTIONS)[0].shadows[
                0
            ].spacing_bytes, ()

        return (cache.find(launch_info.values) or cache.add(launch_info.values, plan_granule))[0]

    assert [get_granule_bytes(stride=64, row_count=32), get_granule_bytes(stride=192, row_count=16)] == [256, 256]
    with mock.patch.object(cache, "add", side_effect=AssertionError):
        assert get_granule_bytes(stride=320, row_count=7) == 256
    assert [get_granule_bytes(stride=96), get_granule_bytes(offset=8)] == [128, 32]


def find_colliding_words():
    """Return two first words of a granule whose short hashes are equal."""
    words_by_hash = {}
    pairs = ((words_by_hash.setdefault(word * GOLDEN_RATIO % 2**64 >> 48, word), word) for word in itertools.count(1))
    return next((first, second) for first, second in pairs if first != second)


@pytest.mark.parametrize("difference", ["none", "first", "last", "swapped", "colliding"])
@pytest.mark.parametrize("second_row", [3, 27, 59], ids=["threads", "other vector", "programs"])
def test_rows_with_one_slot(backend, second_row, difference):
    out, values = (create_aligned(backend.device, 2 * ROWS, WIDTH) for _ in range(2))
    slots = torch.arange(2 * ROWS, device=backend.device)
    slots[second_row] = 10
    changes = {
        "none": [],
        "first": [(10, 0, 1)],
        "last": [(10, WIDTH - 1, -(2**31))],
        "swapped": [(10, 5, 7), (second_row, 37, 7)],
        "colliding": [(row, 0, word) for row, word in zip((10, second_row), find_colliding_words(), strict=True)],
    }
    for row, column, value in changes[difference]:
        values[row, column] = value
    with backend.check() as report:
        scatter_rows[(2,)](out, values, slots, WIDTH, WIDTH, 2 * ROWS, ROWS, WIDTH)
    if difference == "none":
        assert [finding.severity for finding in report.findings] == ["warning"] * (second_row >= ROWS)
    else:
        assert [(finding.kind, finding.accesses[0].index[0]) for finding in report.errors] == [("global-race", 10)]


@gluon.jit
def store_in_two_layouts(out, changed_index):
    if gl.program_id(0) == 0:
        indices = gl.arange(0, 512, gl.BlockedLayout([4], [32], [4], [0]))
        gl.store(out + indices, indices * 37)
    else:
        others = gl.arange(0, 512, gl.BlockedLayout([1], [32], [4], [0]))
        gl.store(out + others, others * 37 + (others == changed_index))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int64])
def test_hash_does_not_depend_on_the_layout(backend, dtype):
    for changed_index, expected_severities in ((-3, {"warning"}), (301, {"warning", "error"})):
        with backend.check() as report:
            store_in_two_layouts[(2,)](create_aligned(backend.device, 512, dtype=dtype), changed_index)
        assert {finding.severity for finding in report.findings} == expected_severities


@triton.jit
def scatter_segments(out, values, slots, row_stride, width, STEP: tl.constexpr, SHIFT: tl.constexpr = 0):
    row, columns = tl.program_id(0), tl.program_id(1) * 256 + tl.arange(0, 256) + SHIFT
    segment = tl.load(values + row * 512 + columns, columns < width)
    tl.store(out + tl.load(slots + row) * row_stride + columns * STEP, segment, columns < width)


def launch_segments(device, slots, row_stride, width, step=1, shift=0, values=None, dtype=torch.int32):
    out = create_aligned(device, 8 * 1024, dtype=dtype, offset=1)
    values = create_aligned(device, len(slots), 512, dtype=dtype, offset=1) if values is None else values
    slots = torch.tensor(slots, device=device)
    scatter_segments[len(slots), 2](out, values, slots, row_stride, width, step, shift)


@pytest.mark.parametrize(
    ("arguments", "granule_bytes"),
    [((301, 301), 128), ((907, 301, 3), 128), ((299, 301), 4), ((601, 301, 3), 4), ((301, 301, 1, 3), 4)],
    ids=["unaligned", "strided", "overlapping rows", "overlapping strided rows", "shifted segments"],
)
def test_disjoint_rows_are_divided_into_segments(arguments, granule_bytes):
    (shadow,) = instrument_launch(capture_launch(lambda: launch_segments("cpu", [0], *arguments)))[1].shadows
    assert (shadow.granule_bytes, shadow.spacing_bytes) == (granule_bytes, 4)


@pytest.mark.parametrize(("step", "dtype"), [(1, torch.int32), (3, torch.int8)], ids=["unaligned", "strided"])
@pytest.mark.parametrize(
    ("slots", "changed_column", "expected_severities"),
    [([2, 0, 1], 0, set()), ([1, 0, 1], 289, {"warning"}), ([1, 0, 1], 288, {"warning", "error"})],
    ids=["adjacent rows", "equal rows", "last element differs"],
)
def test_races_between_segments(backend, step, dtype, slots, changed_column, expected_severities):
    values = create_aligned(backend.device, 3, 512, dtype=dtype, offset=1)
    values[2, changed_column] = 1
    with backend.check() as report:
        launch_segments(backend.device, slots, 289 * step, 289, step, values=values, dtype=dtype)
    assert ({finding.severity for finding in report.findings}, report.unchecked) == (expected_severities, [])
