"""Tests of which memory gets a shadow, and of the shadow's size."""

import mmap

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.plan import plan_instrumentation
from tritonkit.compiler.gsan.shadow import cells
from tritonkit.compiler.gsan.widths import MAX_GRANULE_BYTES
from tritonkit.compiler.runtime.tensor_extents import get_tensor_extent
from tritonkit.tests.support.backends import SHADOWED_OPTIONS
from tritonkit.tests.support.tensors import create_aligned
from tritonkit.tools.bench.workloads import standard as workloads


def get_shadow_bytes(launch):
    """Return the size of each shadow, keyed by the positions of the arguments that share it."""
    plan, layouts = plan_instrumentation(LaunchInfo.from_launch(launch, SHADOWED_OPTIONS), SHADOWED_OPTIONS)
    return {
        shadow.alias_group.members: layout.word_count * cells.CELL_BYTES
        for shadow, layout in zip(plan.shadows, layouts, strict=True)
    }


def test_only_written_memory_has_a_shadow(cpu):
    x, y, out = create_aligned("cpu", 3, 4096, dtype=torch.float32)
    with cpu.check_clean():
        workloads.add[(4,)](x, y, out, 4096, 1024)
        workloads.add[(4,)](x, y, y, 4096, 1024)
    bytes_per_word = out.nbytes // MAX_GRANULE_BYTES * cells.CELL_BYTES
    # Overlapping arguments add a secondary accessor, a thread cell and a second value word.
    assert list(map(get_shadow_bytes, cpu.launches)) == [{(2,): 2 * bytes_per_word}, {(1, 2): 5 * bytes_per_word}]


@triton.jit
def increment_counters(total):
    tl.atomic_add(total + tl.arange(0, 16), 1)


def test_atomic_only_memory_has_no_shadow(cpu):
    with cpu.check_clean():
        increment_counters[(4,)](cpu.zeros(16))
    assert get_shadow_bytes(cpu.launches[0]) == {}


def test_sparse_write_gets_a_shadow_proportional_to_the_written_bytes(cpu):
    no_reserve = 0x4000
    pages = mmap.mmap(-1, 40 << 30, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    cache, new_rows = torch.frombuffer(pages, dtype=torch.half).view(-1, 1024), cpu.randn(8, 1024, dtype=torch.half)
    slots = torch.arange(8) * (len(cache) // 8)
    with cpu.check_clean():
        workloads.append_to_cache[(8,)](cache, new_rows, slots, 1024)
    assert torch.equal(cache[slots], new_rows)
    assert get_shadow_bytes(cpu.launches[0]) == {(0,): 6 * new_rows.nbytes // MAX_GRANULE_BYTES * cells.CELL_BYTES}


def test_grid_above_max_programs_is_unchecked(cpu, monkeypatch):
    monkeypatch.setattr(cells, "MAX_PROGRAMS", 3)
    with cpu.check() as report:
        workloads.scale_in_place[(4,)](cpu.zeros(4096), 4096, 1024)
    assert [entry.reason for entry in report.unchecked] == ["races: the limit is 3 programs; use a smaller grid"]


@pytest.mark.parametrize(
    ("view", "offset", "index"),
    [
        (lambda x: x, 4 * 6 + 2, (4, 2)),
        (lambda x: x, -6, (-1, 0)),
        (lambda x: x.T, 7, (1, 1)),
        (lambda x: x[:1], 6, (1, 0)),
        (lambda x: x[:, None], 13, (2, 0, 1)),
        (lambda x: x[0].expand(3, 6), 6, (0, 6)),
        (lambda x: x[0, :1], 3, (3,)),
        (lambda x: x[0, 0], 2, (2,)),
        (lambda x: x[:, 0], 7, None),
    ],
)
def test_address_maps_to_element_index(view, offset, index):
    extent = get_tensor_extent(view(torch.zeros(4, 6)))
    assert extent.get_element_index(extent.start + 4 * offset) == index
