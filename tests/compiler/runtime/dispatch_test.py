"""Generated dispatchers select the kernel that Triton selects, and notice every change that Triton notices."""

import contextlib
import functools
import random
import types
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.amd.driver import HIPLauncher
from triton.backends.nvidia.driver import CudaLauncher
from triton.runtime import driver, jit
from triton.runtime.autotuner import Autotuner

from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.runtime.direct_launch import LaunchSequence, LaunchStep
from tritonkit.compiler.runtime.dispatch import jit_function
from tritonkit.compiler.runtime.hooks.dispatch import dispatch_hooks
from tritonkit.compiler.runtime.hooks.launch import bypass_interception, intercept_launches
from tritonkit.compiler.runtime.native_launcher import compile_native_launcher
from tritonkit.compiler.runtime.virtual_driver import VirtualDriver, use_virtual_driver

OFFSET = tl.constexpr(1)


def store_value(out, value, BLOCK: tl.constexpr = 16):
    tl.store(out + tl.arange(0, BLOCK), OFFSET)


@contextlib.contextmanager
def record_launches(target="sm_90"):
    """Yield the launches, and a mock that counts those that Triton dispatched. Compilation is replaced by a stub."""

    def create_stub(source, target, options):
        compiled = object.__new__(triton.compiler.CompiledKernel)
        compiled.__dict__.update(src=source, name="stub", module=None, function=0, packed_metadata=(), _run=mock.Mock())
        compiled._init_handles = lambda: None
        return compiled

    launches = []
    with (
        mock.patch.object(triton.compiler, "compile", create_stub),
        mock.patch.object(jit, "compute_cache_key", wraps=jit.compute_cache_key) as triton_dispatch,
        use_virtual_driver(TARGETS[target]),
        intercept_launches(launches.append),
    ):
        yield launches, triton_dispatch


def summarize_launch(launch):
    return launch.kernel, launch.grid, launch.stream, list(map(id, launch.args))


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_random_calls_launch_what_triton_launches(target):
    generator, storage = random.Random(0), torch.zeros(64)
    tensors = [storage, storage[1:], storage[4:], storage.half(), torch.nn.Parameter(storage)]
    integers = [0, 1, 2, 3, 16, 17, -1, -16, 2**30, 2**31 - 1, 2**31, 2**31 + 1, -(2**31), -(2**31) - 16, 2**63]
    values = [*integers, 1.0, 0.5, True, False, None, (1, 16), (2, storage), tl.constexpr(3), *tensors]
    grids = [(3,), [2, 5], (1, 2, 3), (torch.tensor(7),), lambda named: (named["BLOCK"],)]
    with record_launches(target) as (launches, triton_dispatch):
        kernel, calls = triton.jit(store_value), []
        for _ in range(300):
            named = {"out": generator.choice(tensors), "value": generator.choice(values)}
            named |= generator.choice([{}, {"BLOCK": 16}, {"BLOCK": 32}])
            args = [named.pop(name) for name in list(named)[: generator.choice([1, 3, 3, 3])]]
            calls.append((generator.choice(grids), args, named | generator.choice([{}, {}, {"num_warps": 8}])))
        for grid, args, kwargs in calls:
            expected = kernel[grid](*args, **kwargs)
            triton_dispatch.reset_mock()
            expected_launch = summarize_launch(launches[-1])
            with dispatch_hooks:
                for _ in range(2):
                    assert kernel[grid](*args, **kwargs) is expected
                    assert summarize_launch(launches[-1]) == expected_launch
            assert triton_dispatch.call_count <= 1
    assert len(launches) == 3 * len(calls)


@pytest.fixture
def warm_kernel():
    with record_launches() as (launches, triton_dispatch), dispatch_hooks:
        kernel, out = triton.jit(store_value), torch.zeros(16)
        compiled = kernel[(1,)](out, 2)
        yield types.SimpleNamespace(
            kernel=kernel,
            compiled=compiled,
            out=out,
            launches=launches,
            triton_dispatch=triton_dispatch,
            launch=functools.partial(kernel[(1,)], out, 2),
        )


def test_new_sizes_and_tensors_do_not_reach_triton(warm_kernel):
    for size in range(2, 200, 16):
        warm_kernel.kernel.run(torch.zeros(size), size, grid=(size,), warmup=False)
    assert (len(warm_kernel.launches), warm_kernel.triton_dispatch.call_count) == (14, 1)


def test_a_changed_global_is_an_error(warm_kernel, monkeypatch):
    monkeypatch.setitem(globals(), "OFFSET", tl.constexpr(2))
    with pytest.raises(RuntimeError, match="OFFSET has changed"):
        warm_kernel.launch()


def test_a_changed_stream_is_used(warm_kernel):
    with (
        mock.patch.object(VirtualDriver, "get_current_stream", side_effect=[5, 6]),
        use_virtual_driver(TARGETS["sm_90"]),
    ):
        warm_kernel.launch(), warm_kernel.launch()
    assert [launch.stream for launch in warm_kernel.launches] == [0, 5, 6]


def test_a_changed_device_or_driver_has_its_own_kernel(warm_kernel, monkeypatch):
    monkeypatch.setattr(driver.active, "_target", TARGETS["sm_80"])
    other_device_kernel = warm_kernel.launch()
    with use_virtual_driver(TARGETS["gfx942"]):
        assert len({warm_kernel.compiled, other_device_kernel, warm_kernel.launch()}) == 3


@pytest.mark.parametrize(
    "change",
    [
        lambda kernel, _: kernel.device_caches.clear(),
        lambda kernel, _: kernel.device_caches[driver.active.get_current_device()][0].clear(),
        lambda kernel, monkeypatch: monkeypatch.setattr(kernel, "debug", True),
        lambda _, monkeypatch: monkeypatch.setattr(triton.knobs.runtime, "debug", True),
        lambda _, monkeypatch: monkeypatch.setattr(triton.knobs.compilation, "instrumentation_mode", "consan"),
    ],
)
def test_a_cleared_cache_or_changed_setting_compiles_again(warm_kernel, monkeypatch, change):
    change(warm_kernel.kernel, monkeypatch)
    assert warm_kernel.launch() is not warm_kernel.compiled


def test_hooks_and_patches_see_every_launch(warm_kernel, monkeypatch):
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [print])
    warm_kernel.launch()
    assert warm_kernel.launches[-1].hooks[1].calls == [print]
    monkeypatch.undo()
    with mock.patch.object(warm_kernel.kernel, "run") as run:
        warm_kernel.launch()
    warm_kernel.kernel.add_pre_run_hook(hook := mock.Mock())
    warm_kernel.launch()
    assert run.call_count == hook.call_count == 1


def test_an_earlier_patch_of_another_library_is_kept(monkeypatch):
    monkeypatch.setattr(Autotuner, "run", patch := lambda *args, **kwargs: None)
    with dispatch_hooks:
        assert Autotuner.run is patch


def test_the_active_handler_receives_the_launch(warm_kernel):
    with intercept_launches((inner_launches := []).append):
        warm_kernel.launch()
    with bypass_interception():
        warm_kernel.launch()
    warm_kernel.launch()
    assert (len(inner_launches), warm_kernel.compiled._run.call_count, len(warm_kernel.launches)) == (1, 1, 2)


def test_a_launch_sequence_is_launched_directly_unless_a_tool_is_active():
    metadata = types.SimpleNamespace(instrumentation_mode="")
    sequence = LaunchSequence([LaunchStep(types.SimpleNamespace(metadata=metadata, run=print, _run=None), 1, ())], 0)
    with intercept_launches(print, is_default=True):
        assert not sequence.needs_triton_launcher()
        with intercept_launches(print):
            assert sequence.needs_triton_launcher()


def test_triton_validates_a_tensor_on_another_device(monkeypatch):
    monkeypatch.setattr(jit_function, "get_virtual_driver", lambda: None)
    out = torch.zeros(16)
    with record_launches() as (_, triton_dispatch), dispatch_hooks:
        kernel, device = triton.jit(store_value), driver.active.get_current_device()
        for tensor_device, expected_count in [(device, 1), (device, 1), (device + 1, 2)]:
            out.get_device = mock.Mock(return_value=tensor_device)
            kernel[(1,)](out, 2)
            assert triton_dispatch.call_count == expected_count


def test_a_scalar_parameter_receives_a_tensor_and_not_its_address():
    def take_scalar(out, value: tl.int32):
        pass

    handler, out, value = mock.Mock(), torch.zeros(16), torch.tensor(3)
    with record_launches(), intercept_launches(handler), dispatch_hooks:
        kernel = triton.jit(take_scalar)
        kernel[(1,)](out, value), kernel[(1,)](out, value)
    address, scalar = handler.bind_kernel.return_value.call_args.args[3]
    assert address == out.data_ptr() and scalar is value


def test_a_grid_function_runs_once_and_may_replace_an_argument(warm_kernel):
    compute_grid = mock.Mock(side_effect=lambda named: (named.update(value=18), (4,))[1])
    warm_kernel.kernel[compute_grid](warm_kernel.out, 2)
    assert (compute_grid.call_count, warm_kernel.launches[-1].grid, warm_kernel.launches[-1].args[1]) == (
        1,
        (4, 1, 1),
        18,
    )


def test_invalid_calls_raise_tritons_errors(warm_kernel):
    for args, kwargs in [((), {}), ((1, 2, 16, 4), {}), ((1, 2), {"value": 2}), ((1, object()), {})]:
        with pytest.raises(TypeError):
            warm_kernel.kernel[(1,)](*args, **kwargs)
    with pytest.raises(KeyError, match="unknown"):
        warm_kernel.launch(unknown=1)


def test_autotune_and_heuristics_add_their_arguments():
    hooked_blocks, out = [], torch.zeros(64)
    configs = [
        triton.Config({"BLOCK": block}, pre_hook=lambda named: hooked_blocks.append(named["BLOCK"]))
        for block in (16, 32)
    ]
    times = iter([2, 1, 1, 2, 1, 2])
    with record_launches() as (launches, triton_dispatch), dispatch_hooks:
        kernel = triton.heuristics({"value": lambda named: named["BLOCK"] + len(named["out"])})(triton.jit(store_value))
        tuner = triton.autotune(configs, key=[], do_bench=lambda *_, **__: [next(times)] * 3)(kernel)
        for tensor in (out, out.half(), out[:48], out.half()):
            tuner[(1,)](tensor)
        assert (triton_dispatch.call_count, tuner.best_config) == (2, configs[0])
        tuner.cache.clear()
        tuner[(1,)](out)
        with pytest.raises(TypeError, match="BLOCK"):
            tuner[(1,)](out, BLOCK=16)
    assert [launch.args[1:] for launch in launches] == [(96, 32), (80, 16), (80, 32), (80, 16), (80, 16)]
    assert hooked_blocks[:5] == [32, 16, 32, 16, 16]


@pytest.mark.parametrize("launcher_class", [CudaLauncher, HIPLauncher])
@pytest.mark.parametrize("scratch_size", [0, 128])
def test_the_native_launcher_passes_what_tritons_launcher_passes(launcher_class, scratch_size):
    launcher = object.__new__(launcher_class)
    launcher.__dict__.update(launch=mock.Mock(), launch_cooperative_grid=True, launch_pdl=False, gsan_enabled=False)
    launcher.__dict__.update(num_ctas=1, warp_size=64, arg_annotations=["annotation"], kernel_signature=b"signature")
    scratch = {"global_scratch_size": scratch_size, "profile_scratch_size": 0}
    launcher.__dict__.update(scratch, global_scratch_align=1, profile_scratch_align=1)
    metadata = types.SimpleNamespace(instrumentation_mode="", **scratch)
    compiled = types.SimpleNamespace(_run=launcher, metadata=metadata, function=9, packed_metadata=(4, 1, 0))
    allocator = types.SimpleNamespace(get=lambda: lambda size, *_: size)
    with use_virtual_driver(TARGETS["sm_90"]), mock.patch("triton.runtime._allocation._allocator", allocator):
        launcher(2, 3, 4, 5, 9, (4, 1, 0), None, None, None, 1024, 0.5)
        compile_native_launcher(compiled)((2, 3, 4), 5, (1024, 0.5))
    expected, actual = launcher.launch.call_args_list
    assert actual == expected


@pytest.mark.gpu
def test_host_memory_is_rejected_unless_it_is_pinned():
    kernel, pinned = triton.jit(store_value), torch.zeros(16).pin_memory()
    with intercept_launches(lambda launch: launch.run_original()), dispatch_hooks:
        for out in (torch.zeros(16, device="cuda"), pinned):
            kernel[(1,)](out, 2)
        with pytest.raises(ValueError, match="cpu tensor"):
            kernel[(1,)](torch.zeros(16), 2)
    torch.cuda.synchronize()
    assert pinned.sum() == 16
