"""A check on the CPU compiles a kernel only to TTGIR, unless its machine code is read or may fail to compile."""

from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.errors import PTXASError

from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver
from tritonkit.tools.checker.session import collect_report
from tritonkit.tools.checker.settings import Settings


def sum_product(x, out):
    offsets = tl.arange(0, 16)
    tile = tl.load(x + offsets[:, None] * 16 + offsets[None, :])
    tl.store(out + offsets, tl.sum(tl.dot(tile, tile), 0))


def call_assembly(out, TEXT: tl.constexpr):
    tl.store(out, tl.inline_asm_elementwise(TEXT, "=r,r", [tl.load(out)], tl.int32, True, 1))


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path):
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(tmp_path)
        yield


def test_machine_code_is_compiled_when_read_and_never_shared_with_a_gpu():
    x, out = torch.ones(16, 16, dtype=torch.float16), torch.zeros(16)
    with mock.patch.object(CUDABackend, "make_ptx", autospec=True, side_effect=CUDABackend.make_ptx) as make_ptx:
        with collect_report(Settings(use_gpu=False)):
            deferred = triton.jit(sum_product)[(1,)](x, out)
            assert out.tolist() == [256] * 16 and make_ptx.call_count == 0
            assert "mma.sync" in deferred.asm["ptx"] and make_ptx.call_count == 1
        with use_virtual_driver(TARGETS["sm_90"]):
            complete = triton.jit(sum_product).warmup(x, out, grid=(1,))
    assert make_ptx.call_count == 2 and complete.asm["sass"] == deferred.asm["sass"]
    assert complete.hash != deferred.hash and complete.metadata.shared > 0
    assert deferred.metadata._replace(hash=complete.hash) == complete.metadata


def test_inline_assembly_is_assembled_until_it_has_been_accepted():
    kernel, out = triton.jit(call_assembly)[(1,)], torch.zeros(1, dtype=torch.int32)
    with collect_report(Settings(use_gpu=False)):
        cubins = [kernel(out, "add.s32 $0, $1, 1;", num_warps=count).kernel for count in (1, 2)]
        assert list(map(bool, cubins)) == [True, False] and out.item() == 2
        for warp_count in (1, 2):
            with pytest.raises(PTXASError):
                kernel(out, "add.s33 $0, $1, 1;", num_warps=warp_count)


def copy_element(x, out, CACHE: tl.constexpr, EVICTION: tl.constexpr):
    tl.store(out, tl.load(x, cache_modifier=CACHE, eviction_policy=EVICTION))


def test_modifiers_that_ptxas_rejects_raise_its_error():
    kernel, x, out = triton.jit(copy_element)[(1,)], torch.ones(1), torch.zeros(1)
    with collect_report(Settings(use_gpu=False)):
        assert [bool(kernel(x, out, ".cg", "", num_warps=count).kernel) for count in (1, 2)] == [True, False]
        assert not kernel(x, out, "", "evict_last").kernel
        with pytest.raises(PTXASError):
            kernel(x, out, ".cg", "evict_last")
