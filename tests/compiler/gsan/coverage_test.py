"""Tests of the proof that a launch writes a whole storage, against what the executor writes."""

import random

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.analysis.integer import guarded_cache
from tritonkit.compiler.executor.executor import execute_plain
from tritonkit.compiler.gsan.elision import coverage
from tritonkit.compiler.gsan.gpu.poison_search import PoisonSearcher
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.options import Options
from tritonkit.tests.support.capturing import capture_launch
from tritonkit.tools.bench.workloads.problems import PROBLEMS

FORMS = ["tiles", "loop", "split", "reversed", "either", "branch", "return", "data", "shifted"]


@triton.jit(do_not_specialize=["row_count", "width", "stride", "stop"])
def store_ones(out, flags, row_count, width, stride, stop, FORM: tl.constexpr):
    tile_row, tile_column = tl.program_id(0), tl.program_id(1)
    if FORM == "split":
        tile_row, tile_column = tile_row // stop, tile_row % stop
    rows, columns = tile_row * 2 + tl.arange(0, 2)[:, None], tile_column * 4 + tl.arange(0, 4)[None, :]
    mask = (rows < row_count) & (columns < width)
    if FORM == "loop":
        for start in range(0, stop, 4):
            tl.store(out + rows * stride + start + columns, 1, (rows < row_count) & (start + columns < width))
    elif FORM == "reversed":
        tl.store(out + rows * stride + width - 1 - columns, 1, mask)
    elif FORM == "either":
        tl.store(out + rows * stride + columns, 1, mask & ((rows < stop) | (columns > stop)))
    elif FORM == "branch":
        if tile_row != stop:
            tl.store(out + rows * stride + columns, 1, mask)
    elif FORM == "data":
        tl.store(out + rows * stride + columns, 1, mask & (tl.load(flags + columns % 2) > 0))
    elif FORM == "shifted":
        tl.store(out + rows * stride + columns, 1, (rows < row_count) & (columns + stop <= width))
    else:
        if FORM == "return":  # noqa: SIM102
            if tile_row == stop:
                return
        tl.store(out + rows * stride + columns, 1, mask)


def prove_coverage(launch, position):
    return coverage.writes_whole_storage(LaunchInfo.from_launch(launch, Options()), position)


@pytest.mark.parametrize("form", FORMS)
def test_coverage_proofs_are_sound(monkeypatch, form):
    """Without a cache, a failed proof cannot hide a later wrong one."""
    monkeypatch.setattr(coverage, "_get_coverage_cache", lambda *_: guarded_cache.GuardedCache())
    monkeypatch.setattr(coverage, "_get_general_cache", lambda *_: guarded_cache.GeneralCache("", lambda _: False))
    generator, outcomes = random.Random(0), set()
    for _ in range(200):
        row_count, width, stop = generator.randint(1, 6), generator.randint(1, 9), generator.choice([1, 1, 2, 3, 9])
        stride, grid = width + (generator.random() < 0.1), (generator.randint(1, 6), generator.choice([1, 1, 2, 3]))
        out, flags = torch.zeros(row_count * stride), torch.tensor([1, generator.randint(0, 1)])
        arguments = out, flags, row_count, width, stride, stop, form
        launch = capture_launch(lambda: store_ones[grid](*arguments))  # noqa: B023
        execute_plain(launch)
        outcomes.add((prove_coverage(launch, 0), bool(out.all())))
    is_provable = form in ("tiles", "loop", "split")
    assert outcomes >= {(is_provable, True), (False, False)}
    assert (True, False) not in outcomes


@pytest.mark.parametrize(("name", "position"), [("add", 2), ("softmax", 1), ("matmul_ptr", 2)])
def test_common_outputs_are_proved_written(name, position):
    assert prove_coverage(capture_launch(PROBLEMS[name]("cpu", 256).launch), position)


@pytest.mark.parametrize(("row_count", "search_count"), [(4, 0), (3, 1)])
def test_only_a_partly_written_output_is_searched(emulator, monkeypatch, row_count, search_count):
    searches = []
    monkeypatch.setattr(PoisonSearcher, "search_view", lambda _, view, *__: searches.append(view))
    with emulator.check():
        store_ones[(2, 2)](out := torch.empty(4, 8), out, row_count, 8, 8, 0, "tiles")
        out.sum()
    assert len(searches) == search_count
