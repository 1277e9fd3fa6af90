"""Races between programs, each with a fixed variant, and shared accesses that do not race."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonkit.compiler.gsan.options import Options
from tritonkit.tests.faults.harness import assert_faults

KIND = "global-race"
parametrize_buggy = pytest.mark.parametrize("buggy", [False, True], ids=["fixed", "buggy"])


@triton.jit
def write_blocks(out, pitch, STORES_SAME_VALUE: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * pitch + tl.arange(0, BLOCK)
    tl.store(out + i, i % 100 if STORES_SAME_VALUE else tl.program_id(0) + 1)  # fault


@pytest.mark.parametrize("merge", [True, False], ids=["merged", "unmerged"])
@pytest.mark.parametrize("pitch", [2048, 2047, 2032])
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.int64])
def test_overlapping_stores(backend, dtype, pitch, merge):
    with backend.check(options=Options(merge_shadow_updates=merge, prove_disjointness=False)) as report:
        write_blocks[(2,)](backend.zeros(4096, dtype=dtype), pitch, False, 2048)
    assert_faults(report, KIND, write_blocks, buggy=pitch < 2048)
    for finding in report.findings:
        assert {access.program for access in finding.accesses} == {(0, 0, 0), (1, 0, 0)}
        assert all(access.argument == "out" and pitch <= access.index[0] < 2048 for access in finding.accesses)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float32])
def test_storing_the_same_value_is_a_warning(backend, dtype):
    with backend.check() as report:
        write_blocks[(3,)](backend.zeros(4096, dtype=dtype), 16, True, 1024)
    assert [(finding.kind, finding.severity) for finding in report.findings] == [(KIND, "warning")]


@triton.jit
def store_either_sign(out, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, (i + 1.0) * (1 - 2 * tl.program_id(0)))  # fault


def test_values_that_differ_only_in_sign(backend):
    with backend.check() as report:
        store_either_sign[(2,)](backend.zeros(512), 512)
    assert_faults(report, KIND, store_either_sign)


@triton.jit
def overwrite_with_equal_value(out):
    if tl.program_id(0) == 0:
        tl.store(out, 1.0)  # fault
        tl.debug_barrier()
    tl.store(out, 2.0)  # fault


def test_overwritten_value_still_races(backend):
    with backend.check() as report:
        overwrite_with_equal_value[(2,)](backend.zeros(1))
    assert_faults(report, KIND, overwrite_with_equal_value)


@triton.jit
def apply_stencil(src, dst, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    center = tl.load(src + i)
    right = tl.load(src + i + 1, i + 1 < n, 0)  # fault
    tl.debug_barrier()
    tl.store(dst + i, center + right)  # fault


@parametrize_buggy
@pytest.mark.parametrize("program_count", [2, 5000])
def test_stencil_on_aliased_arguments(backend, buggy, program_count):
    program_count = min(program_count, 200) if backend.emulated_gpu else program_count
    x = backend.randn(program_count * 64)
    with backend.check() as report:
        apply_stencil[(program_count,)](x, x.view(-1, 64) if buggy else torch.empty_like(x), len(x), 64)
    assert_faults(report, KIND, apply_stencil, buggy=buggy)
    for finding in report.findings:
        load, store = finding.accesses
        assert (load.argument, store.argument) == ("src", "dst")
        assert (store.program[0], store.index) == (load.program[0] + 1, (store.program[0], 0))


@triton.jit
def accumulate_blocks(x, total, ATOMIC: tl.constexpr, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    v = tl.load(x + (tl.program_id(1) * 2 + tl.program_id(2)) * BLOCK + j)
    if ATOMIC:
        tl.atomic_add(total + j, v)
    else:
        partial_sum = tl.load(total + j)  # fault
        tl.store(total + j, partial_sum + v)  # fault


@parametrize_buggy
@pytest.mark.parametrize("block", [1, 1024])
def test_accumulation(backend, buggy, block):
    with backend.check() as report:
        accumulate_blocks[(1, 3, 2)](backend.randn(6, block), backend.zeros(block), not buggy, block)
    assert_faults(report, KIND, accumulate_blocks, buggy=buggy)


@triton.jit
def zero_then_add_total(total, BUGGY: tl.constexpr):
    j = tl.arange(0, 32)
    if BUGGY and tl.program_id(0) == 0:
        tl.store(total + j, 0.0)  # fault
    tl.atomic_add(total + j, 1.0)  # fault


@parametrize_buggy
def test_store_races_with_atomics(backend, buggy):
    with backend.check() as report:
        zero_then_add_total[(8,)](backend.zeros(32), buggy)
    assert_faults(report, KIND, zero_then_add_total, buggy=buggy)


@triton.jit
def read_and_update_scale(scale, out, writer):
    s = tl.load(scale)  # fault
    tl.store(out + tl.program_id(0), s)
    if tl.program_id(0) == writer:
        tl.store(scale, s * 2)  # fault


@pytest.mark.parametrize("writer", [-1, 0, 150, 299])
def test_many_readers_and_one_writer(backend, writer):
    with backend.check() as report:
        read_and_update_scale[(300,)](backend.randn(1), backend.zeros(300), writer)
    assert_faults(report, KIND, read_and_update_scale, buggy=writer >= 0)
    for finding in report.findings:
        load, store = finding.accesses
        assert store.program == (writer, 0, 0)
        assert load.program not in (None, store.program)


@triton.jit
def store_words_and_byte(words, byte_view, byte_offset):
    if tl.program_id(0) == 0:
        tl.store(words + tl.arange(0, 512), -1)  # fault
    else:
        tl.store(byte_view + byte_offset, 3)  # fault


@parametrize_buggy
def test_reinterpreted_view_is_exact_to_the_byte(backend, buggy):
    words = backend.zeros(513, dtype=torch.int32)
    with backend.check() as report:
        store_words_and_byte[(2,)](words, words.view(torch.int8), 2048 - buggy)
    assert_faults(report, KIND, store_words_and_byte, buggy=buggy)


@triton.jit
def store_interleaved(even, odd, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK) * 2
    tl.store(tl.where(tl.program_id(0) == 0, even, odd) + i, tl.program_id(0))


def test_interleaved_views(backend):
    pairs = backend.zeros(256, 2, dtype=torch.int8)
    with backend.check_clean():
        store_interleaved[(2,)](pairs[:, 0], pairs[:, 1], 256)
    assert pairs.sum(0).tolist() == [0, 256]


@triton.jit
def compute_matmul_in_place(a, b, c, K):
    i = tl.arange(0, 64)
    acc = tl.zeros((64, 64), tl.float32)
    for k in range(0, K, 64):
        lhs = tl.load(a + i[:, None] * K + k + i[None, :])  # fault
        acc = tl.dot(lhs, tl.load(b + (k + i[:, None]) * K + tl.program_id(0) * 64 + i[None, :]), acc)
    tl.store(c + i[:, None] * K + tl.program_id(0) * 64 + i[None, :], acc)  # fault


@parametrize_buggy
def test_async_copy(backend, buggy):
    a, b = backend.randn(64, 256, dtype=torch.half), backend.randn(256, 256, dtype=torch.half)
    with backend.check() as report:
        compiled = compute_matmul_in_place[(4,)](a, b, a if buggy else torch.empty_like(a), 256, num_stages=3)
    assert "async_copy_global_to_local" in compiled.asm["ttgir"]
    assert_faults(report, KIND, compute_matmul_in_place, buggy=buggy)


@triton.jit
def shift_tiles(src, dst, row_step, col_step):
    tile = src.load([tl.program_id(0) * 16, 0])
    dst.store([tl.program_id(0) * row_step, tl.program_id(0) * col_step], tile)  # fault


@pytest.mark.parametrize(
    ("shape", "steps", "buggy"),
    [
        ((32, 32), (16, 0), False),
        ((32, 32), (15, 0), True),
        ((16, 64), (0, 32), False),
        ((16, 64), (0, 28), True),
        ((15, 32), (15, 0), False),  # The overlap is outside the descriptor's shape.
        ((16, 36), (0, 32), False),
    ],
)
def test_descriptor_stores(backend, shape, steps, buggy):
    src, dst = (TensorDescriptor.from_tensor(t, [16, 32]) for t in (backend.randn(32, 32), backend.zeros(*shape)))
    with backend.check() as report:
        shift_tiles[(2,)](src, dst, *steps)
    assert_faults(report, KIND, shift_tiles, buggy=buggy)


def test_descriptor_stores_of_the_same_values(backend):
    same = backend.randn(16, 32).repeat(2, 1)
    with backend.check() as report:
        shift_tiles[(2,)](*(TensorDescriptor.from_tensor(t, [16, 32]) for t in (same, backend.zeros(16, 32))), 0, 0)
    assert [finding.severity for finding in report.findings] == ["warning"]


@triton.jit
def load_tile_and_store_element(descriptor, flat, out, position):
    if tl.program_id(0) == 0:
        tl.store(out, tl.sum(descriptor.load([1, 0, 0])))  # fault
    else:
        tl.store(flat + position, 1)  # fault


@pytest.mark.parametrize(("position", "buggy"), [((1, 7, 29), True), ((1, 7, 30), False), ((0, 7, 29), False)])
def test_descriptor_load_races_with_a_store(backend, position, buggy):
    x = backend.zeros(2, 8, 32, dtype=torch.half)
    descriptor = TensorDescriptor.from_tensor(x[..., :30], [1, 8, 32])
    offset = sum(index * stride for index, stride in zip(position, x.stride(), strict=True))
    with backend.check() as report:
        load_tile_and_store_element[(2,)](descriptor, x, backend.zeros(1), offset)
    assert_faults(report, KIND, load_tile_and_store_element, buggy=buggy)


@triton.jit
def add_tiles(total, BUGGY: tl.constexpr):
    ones = tl.full((16, 32), 1.0, tl.float32)
    if BUGGY and tl.program_id(0) == 1:
        total.store([0, 0], ones)  # fault
    else:
        total.atomic_add([0, 0], ones)  # fault


@parametrize_buggy
def test_descriptor_reduction(backend, buggy):
    total = backend.zeros(16, 32)
    with backend.check() as report:
        add_tiles[(3,)](TensorDescriptor.from_tensor(total, [16, 32]), buggy)
    assert_faults(report, KIND, add_tiles, buggy=buggy)
    assert buggy or (total == 3).all()


@triton.jit
def fill_tiles(out, tile_count, pitch):
    descriptor = tl.make_tensor_descriptor(out + tl.program_id(0) * pitch, [8, 32], [32, 1], [8, 32])
    for n in range(1, tile_count + 1):
        descriptor.store([0, 0], tl.full((8, 32), 1, tl.float32) * tl.program_id(0))  # fault
        descriptor = tl.make_tensor_descriptor(out + (2 * n + tl.program_id(0)) * pitch, [8, 32], [32, 1], [8, 32])


@parametrize_buggy
def test_descriptor_carried_through_a_loop(backend, buggy):
    with backend.check() as report:
        fill_tiles[(2,)](backend.zeros(6, 8, 32), 3, 240 if buggy else 256)
    assert_faults(report, KIND, fill_tiles, buggy=buggy)


@triton.jit
def scale_through_table(table, x, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    target = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    v = tl.load(x + i)  # fault
    tl.store(target + i, v * 2)  # fault


@parametrize_buggy
def test_loaded_pointer_that_aliases_an_argument(backend, buggy):
    x, first, second = (backend.randn(256) for _ in range(3))
    table = backend.tensor([first.data_ptr(), (x if buggy else second).data_ptr()])
    with backend.check() as report:
        scale_through_table[(2,)](table, x, 256)
    assert_faults(report, KIND, scale_through_table, buggy=buggy)


@triton.jit
def append_program_id(counter, out):
    tl.store(out + tl.atomic_add(counter, 1), tl.program_id(0))


def test_disjoint_indices_from_an_atomic_counter_do_not_race(backend):
    out = backend.zeros(50, dtype=torch.int32)
    with backend.check_clean():
        append_program_id[(50,)](backend.zeros(1, dtype=torch.int32), out)
    assert sorted(out.tolist()) == list(range(50))


def test_launches_do_not_race_with_each_other(backend):
    out = backend.zeros(8192)
    with backend.check_clean():
        for launch in range(70):  # More launches than the shadow has epochs.
            write_blocks[(3,)](out[launch % 2 * 1024 :], 1024, False, 1024)


@triton.jit
def store_by_assembly(out):
    tl.inline_asm_elementwise("st.global.u32 [$1], 1; mov.u32 $0, 0;", "=r,l", [out], tl.int32, False, 1)


@pytest.mark.gpu
def test_inline_assembly_that_accesses_memory_is_unchecked(gpu):
    out = gpu.zeros(1, dtype=torch.int32)
    with gpu.check() as report:
        store_by_assembly[(2,)](out)
    assert ["inline_asm" in entry.reason for entry in report.unchecked] == [True]
    assert out == 1
