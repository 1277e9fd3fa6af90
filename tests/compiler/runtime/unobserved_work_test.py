"""Work that torch's dispatch mode does not see by default: inside operators, on older threads, in other processes."""

import contextlib
import gc
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.options import Options
from tritonkit.compiler.gsan.streams import process_sharing


@triton.jit
def copy_block(x, out):
    j = tl.arange(0, 64)
    tl.store(out + j, tl.load(x + j))


@triton.jit
def store_through_address(address):
    tl.store(address.to(tl.pointer_type(tl.float32)), 1.0)


def copy_from_scratch(device, is_written):
    scratch, out = torch.empty(64, device=device), torch.empty(64, device=device)
    if is_written:
        scratch.fill_(2)
    copy_block[(1,)](scratch, out)
    return out


def list_kinds(report):
    assert report.unchecked == []
    return [finding.kind for finding in report.findings]


@torch.library.custom_op("tritonkit_test::copy_from_scratch", mutates_args=())
def copy_in_custom_operator(x: torch.Tensor, is_written: bool) -> torch.Tensor:
    return copy_from_scratch(x.device, is_written)


@pytest.mark.parametrize("is_written", [True, False])
def test_allocation_in_a_custom_operator_is_poisoned(backend, is_written):
    with backend.check() as report:
        out = copy_in_custom_operator(backend.zeros(64), is_written)
    assert list_kinds(report) == ["uninitialized-read"] * (not is_written)
    assert bool((out == 2).all()) == is_written


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize("is_written", [True, False])
@pytest.mark.parametrize("name", ["lgamma", "hann_window"], ids=["unary", "factory"])
def test_allocation_in_an_overridden_operator_is_poisoned(backend, name, is_written):
    x = backend.zeros(64)
    with torch.library._scoped_library("aten", "IMPL") as library, backend.check() as report:
        library.impl(name, lambda *_, **__: copy_from_scratch(backend.device, is_written), backend.device.upper())
        out = x.lgamma() if name == "lgamma" else torch.hann_window(64, device=backend.device)
    assert list_kinds(report) == ["uninitialized-read"] * (not is_written)
    assert bool((out == 2).all()) == is_written


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_allocation_in_a_composite_override_that_takes_a_number_is_poisoned(cpu):
    x = cpu.zeros(64)
    with torch.library._scoped_library("aten", "IMPL") as library, cpu.check() as report:
        library.impl("copy_", lambda *_: copy_from_scratch(cpu.device, False), "CompositeExplicitAutograd")
        x.copy_(3)
    assert list_kinds(report) == ["uninitialized-read"]


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_an_overridden_operator_accepts_only_numbers(cpu):
    with torch.library._scoped_library("aten", "IMPL") as library, cpu.check():
        library.impl("floor_divide", lambda *_: pytest.fail("numbers are host operands"), "CUDA")
        assert torch.floor_divide(7, 2).item() == 3


def test_a_task_on_an_older_thread_pool_is_observed(backend):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with backend.check() as report:
            pool.submit(copy_from_scratch, backend.device, False).result()
    assert list_kinds(report) == ["uninitialized-read"]


@pytest.mark.parametrize("has_second_stream", [True, False])
def test_an_older_thread_is_listed_if_it_runs_beside_a_second_stream(cpu, has_second_stream):
    if torch.cuda.is_available():
        pytest.skip("other tests leave streams in this process")
    torch.compiler.reset()
    gc.collect()  # Dynamo's caches and uncollected cycles may hold the streams of earlier tests.
    x, can_start = cpu.zeros(64), threading.Event()
    thread = threading.Thread(target=lambda: can_start.wait(60) and x.add_(1), name="older")
    thread.start()
    with cpu.check() as report, torch.cuda.Stream() if has_second_stream else contextlib.nullcontext():
        can_start.set()
        copy_block[(1,)](x, cpu.zeros(64))
        thread.join()
        streams = [torch.cuda.current_stream()]
    assert bool(streams[0].cuda_stream) == has_second_stream
    assert [item.kernel for item in report.unchecked] == ["thread 'older'"] * has_second_stream


def list_sharing_reasons(cpu, kernel, *arguments):
    with cpu.check():
        kernel[(1,)](*arguments)
    storages = {index: each.untyped_storage() for index, each in enumerate(arguments) if torch.is_tensor(each)}
    launch_info = LaunchInfo.from_launch(cpu.launches[-1], Options())
    return list(process_sharing.ProcessSharing(on_gpu=True).iter_unchecked_reasons(launch_info, storages))


@pytest.mark.parametrize("has_peers", [True, False])
def test_memory_that_a_peer_can_map_is_listed(cpu, monkeypatch, has_peers):
    monkeypatch.setattr(process_sharing, "_has_peer_processes", lambda: has_peers)
    private, pooled, mapped = cpu.zeros(64), cpu.zeros(64), torch.frombuffer(bytearray(256), dtype=torch.float32)
    pool = types.SimpleNamespace(snapshot=lambda: [{"address": pooled.data_ptr(), "total_size": 256}])
    monkeypatch.setattr("torch.distributed._symmetric_memory._symm_mem_pools", {"cuda": pool})
    assert list_sharing_reasons(cpu, copy_block, private, cpu.zeros(64)) == []
    for shared in (pooled, mapped):
        expected = ["races between processes: x can be symmetric memory"] * has_peers
        assert list_sharing_reasons(cpu, copy_block, shared, private) == expected
    assert len(list_sharing_reasons(cpu, store_through_address, private.data_ptr())) == has_peers
