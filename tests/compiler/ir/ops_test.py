"""The op table and its views, checked against compiled kernels. Each operand is identified by its source argument."""

import torch
import triton
import triton.language as tl

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.compat.targets import get_target_by_name
from tritonkit.compiler.ir.ops import (
    ForOp,
    MbarrierOp,
    MemoryOp,
    MmaOp,
    TensorMapCreateOp,
    Trait,
    TransferOp,
    get_op_info,
)
from tritonkit.compiler.ir.types import I1, I32
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver


def compile_module(kernel, *args, target="sm_90"):
    with use_virtual_driver(get_target_by_name(target)):
        return Kernel(kernel.warmup(*args, grid=(1,))).read_module()


def find_op(module, name):
    return next(op for op in module.top.walk() if op.name == name)


@triton.jit
def access_scalars(pointer, start, stop, step, expected, value):
    total = 0
    for i in range(start, stop, step):
        total += tl.load(pointer + i, i != expected, value)
    tl.atomic_cas(pointer, expected, value)
    tl.store(pointer, total)
    tl.debug_barrier()


def compile_access_scalars():
    return compile_module(access_scalars, torch.zeros(64, dtype=torch.int32), 2, 50, 3, 5, 7)


def test_views_name_loop_and_memory_operands():
    module = compile_access_scalars()
    pointer, start, stop, step, expected, value = module.kernel.get_body().args
    loop = ForOp(find_op(module, "scf.for"))
    load, cas, store = (MemoryOp(find_op(module, name)) for name in ("tt.load", "tt.atomic_cas", "tt.store"))
    assert [loop.start, loop.stop, loop.step] == loop.op.control_operands == [start, stop, step]
    assert [initial.constant for initial in loop.initial_values] == [0]
    assert (load.mask.type, load.other) == (I1, value)
    assert (cas.pointer, cas.expected, cas.value, cas.mask) == (pointer, expected, value, None)
    assert (store.pointer, store.value, store.mask) == (pointer, loop.op.result, None)


def test_assignment_replaces_or_adds_an_operand():
    module = compile_access_scalars()
    load, store = MemoryOp(find_op(module, "tt.load")), MemoryOp(find_op(module, "tt.store"))
    pointer, mask, _ = load.op.operands
    store.mask, load.other = mask, store.value
    assert store.op.operands == [store.pointer, store.value, mask]
    assert load.op.get_segments() == [[pointer], [mask], [store.value]]


def test_traits_merge_exact_and_prefix_rows():
    module = compile_access_scalars()
    assert sum(op.has_trait(Trait.BARRIER) for op in module.top.walk()) == 1
    assert get_op_info("tt.atomic_cas").traits == {Trait.ATOMIC, Trait.COMPARE_AND_SWAP}
    assert get_op_info("tt.unknown") == ((), frozenset())


@triton.jit
def multiply_tiles(source, target, row_count, column_count, row, column):
    descriptor = tl.make_tensor_descriptor(source, [row_count, column_count], [256, 1], [128, 64])
    tile = descriptor.load([row, column])
    offsets = tl.arange(0, 128)
    tl.store(target + offsets[:, None] * 128 + offsets, tl.dot(tile, tile.T))
    descriptor.store([column, row], tile)


def test_views_name_transfer_and_mma_operands():
    tensors = torch.zeros(64, dtype=torch.float16), torch.zeros(64)
    module = compile_module(multiply_tiles, *tensors, 256, 256, 128, 64, target="sm_100")
    source, _, row_count, column_count, row, column = module.kernel.get_body().args
    creator = TensorMapCreateOp(find_op(module, "ttng.tensormap_create"))
    load = TransferOp(find_op(module, "ttng.async_tma_copy_global_to_local"))
    store = TransferOp(find_op(module, "ttng.async_tma_copy_local_to_global"))
    wait, mma = MbarrierOp(find_op(module, "ttng.wait_barrier")), MmaOp(find_op(module, "ttng.tc_gen5_mma"))
    assert (creator.base, creator.shape, len(creator.strides)) == (source, [column_count, row_count], 1)
    assert creator.address in Flow(module).find_data_dependencies([load.descriptor])
    assert (load.coordinates, store.coordinates) == ([row, column], [column, row])
    assert load.tile.type.shape == store.tile.type.shape == (128, 64)
    assert (wait.barrier, wait.phase.type, load.predicate.type) == (load.barrier, I32, I1)
    assert [value.type.shape for value in (mma.a, mma.b, mma.accumulator)] == [(128, 64), (64, 128), (128, 128)]
    assert mma.use_accumulator.type == mma.predicate.type == I1
    assert [barrier.type.element.bits for barrier in mma.barriers] == [64] * len(mma.barrier_predicates)
