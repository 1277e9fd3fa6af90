"""Scripts that need a CUDA device behave alike on the emulated one and on a GPU."""

import contextlib
import gc
import sys
import threading

import pytest
import torch
import triton
import triton.language as tl
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils._mode_utils import no_dispatch
from torch.utils.checkpoint import checkpoint
from triton.tools.tensor_descriptor import TensorDescriptor

import tritonkit

ON_GPU = torch.cuda.is_available()


def evaluate_as_user(expression):
    """Evaluate `expression` in a module outside tritonkit, which is what gets the emulated answers."""
    return eval(expression, {"torch": torch, "__name__": "user"})


@triton.jit
def gather_elements(table, indices, out):
    j = tl.arange(0, 4)
    tl.store(out + j, tl.load(table + tl.load(indices + j)))


@triton.jit
def increment_elements(x):
    j = tl.arange(0, 4)
    tl.store(x + j, tl.load(x + j) + 1)


@triton.jit
def fill_tile(descriptor):
    descriptor.store([0], tl.full([16], 1, tl.float32))


@contextlib.contextmanager
def check_quietly():
    with tritonkit.check(quiet=True, predict_overflow=False) as report:
        yield report


def test_device_queries(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with check_quietly():
        assert evaluate_as_user("torch.cuda.is_available() and torch.accelerator.is_available()")
        assert evaluate_as_user("torch.cuda.device_count()") >= 1
        assert torch.cuda.is_bf16_supported()
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        assert 0 < free_bytes <= total_bytes == torch.cuda.get_device_properties(0).total_memory
        draw = "(torch.cuda.manual_seed(3), torch.rand(4, device='cuda').tolist())[1]"
        assert evaluate_as_user(draw) == evaluate_as_user(draw)
    assert evaluate_as_user("torch.cuda.is_available()") is ON_GPU


@pytest.mark.skipif(ON_GPU, reason="CUDA has already read the variable")
def test_the_device_can_be_hidden(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with check_quietly():
        assert evaluate_as_user("torch.cuda.is_available(), torch.cuda.device_count()") == (False, 0)


def test_checkpoints_and_generator_state(tmp_path):
    torch.save({"weights": [torch.ones(2)]}, tmp_path / "state.pt")
    with check_quietly():
        assert evaluate_as_user(
            f"torch.load({str(tmp_path / 'state.pt')!r}, map_location='cuda')['weights'][0].is_cuda"
        )
        with torch.random.fork_rng(devices=[0]):
            expected = torch.rand(4, device="cuda").tolist()
        assert torch.rand(4, device="cuda").tolist() == expected


def test_a_generator_has_a_seed_and_an_offset():
    with check_quietly():
        generator = torch.Generator("cuda").manual_seed(5)
        first = torch.rand(4, device="cuda", generator=generator).tolist()
        state = generator.get_state()
        assert state.view(torch.int64).tolist() == [5, generator.get_offset()] and generator.get_offset() > 0
        second = torch.rand(4, device="cuda", generator=generator).tolist()
        assert torch.rand(4, device="cuda", generator=generator.set_state(state)).tolist() == second != first
        torch.cuda.init()
        torch.manual_seed(7)
        assert torch.cuda.default_generators[0].get_state().view(torch.int64).tolist() == [7, 0]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("torch.ones(2).type('torch.cuda.HalfTensor').type()", "torch.cuda.HalfTensor"),
        ("torch.ones(2).type(torch.cuda.FloatTensor).type(torch.int32).type()", "torch.cuda.IntTensor"),
        ("torch.ones(2).cuda().type('torch.FloatTensor').type()", "torch.FloatTensor"),
        ("[t.is_cuda for x in [torch.ones(2)] for t in (x.type_as(x.cuda()), x)]", [True, False]),
        ("[t.is_cuda for x in [torch.ones(2)] for t in (torch.as_tensor(x, device='cuda'), x)]", [True, False]),
        ("[t.is_cuda for x in [torch.ones(2)] for t in (x.view_as(x.cuda()), x)]", [False, False]),
        ("torch.nn.Parameter(torch.ones(2, device='cuda')).is_cuda", True),
        ("__import__('copy').deepcopy(torch.nn.BatchNorm1d(2).cuda()).running_mean.is_cuda", True),
        ("__import__('triton').runtime.driver.active.get_active_torch_device().type", "cuda"),
        ("torch.Generator('cuda').device.type", "cuda"),
        ("torch.vmap(torch.sin)(torch.ones(2, device='cuda')).is_cuda", True),
        ("torch.ones(2, device='cuda').to_sparse().is_cuda", True),
        ("[t.untyped_storage().device.type for t in (torch.ones(2).cuda(), torch.ones(2))]", ["cuda", "cpu"]),
        ("repr(torch.ones(1, device='cuda')), repr(torch.ones(1))", ("tensor([1.], device='cuda:0')", "tensor([1.])")),
        ("[isinstance(t, torch.cuda.FloatTensor) for t in (torch.ones(2).cuda(), torch.ones(2))]", [True, False]),
        ("[t.is_pinned() for t in (torch.ones(2).pin_memory(), torch.ones(2, pin_memory=True))]", [True, True]),
        ("torch.ones(1, 2, 3, 4).cuda(memory_format=torch.channels_last).stride()", (24, 1, 8, 2)),
        ("torch.Stream().device.type, torch.Stream('cpu').device.type", ("cuda", "cpu")),
        ("[isinstance(torch.cuda.current_stream(), c) for c in (torch.Stream, torch.cuda.streams.Stream)]", [True] * 2),
        ("str(torch.device('cuda', __import__('triton').runtime.driver.active.get_current_device()))", "cuda:0"),
    ],
)
def test_a_result_has_the_device_that_it_has_on_a_gpu(expression, expected):
    with check_quietly():
        assert evaluate_as_user(expression) == expected


def test_the_default_device():
    with check_quietly():
        torch.set_default_device("cuda")
        try:
            devices = evaluate_as_user("torch.ones(1).device, torch.get_default_device(), torch.ones(1).cpu().device")
        finally:
            torch.set_default_device(None)
    assert [device.type for device in devices] == ["cuda", "cuda", "cpu"]


def test_memory_statistics():
    with check_quietly():
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        initial_bytes, tensor = torch.cuda.memory_allocated(), torch.empty(1000, device="cuda")
        assert torch.cuda.memory_allocated() - initial_bytes == 4096
        del tensor
        assert torch.cuda.memory_allocated() == initial_bytes <= torch.cuda.max_memory_allocated() - 4096


def test_autograd_callbacks_have_the_device():
    results = []
    record_device = evaluate_as_user("lambda results: lambda x: results.append((x + torch.ones(1).cuda()).is_cuda)")(
        results
    )
    with check_quietly():
        layer = torch.nn.Linear(2, 2).cuda()
        layer.weight.register_hook(record_device)
        layer.register_full_backward_hook(lambda _, __, gradients: record_device(gradients[0]))
        x = torch.ones(2, 2, device="cuda", requires_grad=True)
        with torch.autocast("cuda", torch.bfloat16):
            y = checkpoint(lambda x: (record_device(x), (x @ x).sin())[1], x, use_reentrant=False)
        layer(y.float()).sum().backward()
    assert results == [True] * 4  # The checkpoint's function runs twice.


def test_a_captured_optimizer_step():
    with check_quietly():
        weight = torch.ones(2, device="cuda", requires_grad=True)
        weight.grad, optimizer = torch.ones(2, device="cuda"), torch.optim.Adam([weight], 0.25, capturable=True)
        optimizer.step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            optimizer.step()
        graph.replay()
        graph.replay()
        assert weight.tolist() == pytest.approx([0.25, 0.25], rel=1e-3)


@pytest.mark.skipif(ON_GPU, reason="not every GPU has these operators")
def test_operators_that_the_cpu_lacks():
    with check_quietly():
        a, scales = torch.ones(16, 16, device="cuda").to(torch.float8_e4m3fn), torch.arange(16.0, device="cuda")
        product = torch._scaled_mm(a, a.t(), scales[:, None], scales[None], out_dtype=torch.float32)
        assert torch.equal(product, 16 * scales.outer(scales))
        query = torch.ones(1, 1, 8, 8, device="cuda")
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            assert torch.equal(torch.nn.functional.scaled_dot_product_attention(query, query, query), query)


def test_a_tensor_is_real_while_a_fake_mode_is_suspended():
    with check_quietly():
        with FakeTensorMode(), no_dispatch():
            tensor = torch.ones(2, device="cuda")
        assert tensor.tolist() == [1, 1]


def test_another_thread_has_the_device():
    results = []
    with check_quietly():
        thread = threading.Thread(target=lambda: results.append(evaluate_as_user("torch.ones(1).cuda().is_cuda")))
        thread.start()
        thread.join()
    assert results == [True]


def test_products_with_an_output_dtype():
    with check_quietly():
        x, out = torch.full((2, 2), 255, dtype=torch.bfloat16, device="cuda"), torch.ones(2, 2, device="cuda")
        assert torch.mm(x, x, out_dtype=torch.float32).unique().tolist() == [2 * 255**2]
        torch.addmm(out, x, x, out_dtype=torch.float32, beta=3, out=out)
        assert out.unique().tolist() == [2 * 255**2 + 3]


@pytest.mark.skipif(ON_GPU, reason="cuBLAS adds in its own order")
def test_a_16_bit_product_is_the_rounded_32_bit_one():
    with check_quietly():
        x = torch.randn(2, 64, 64, device="cuda").bfloat16()
        expected = (x.float() @ x.float()).bfloat16()
        assert torch.equal(x @ x, expected)
        assert torch.equal(torch.mm(x[0], x[0], out=torch.empty_like(x[0])), expected[0])


def test_16_bit_operators_accumulate_in_32_bits():
    with check_quietly():
        x = torch.randn(4, 4096, device="cuda").bfloat16()
        assert (x.log_softmax(1) != x.float().log_softmax(1).bfloat16()).float().mean() < 0.001
        table = torch.zeros(1, 1, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        torch.nn.functional.embedding(torch.zeros(1024, dtype=torch.long, device="cuda"), table).sum().backward()
        assert table.grad.item() == 1024
        bias = torch.zeros(8, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        torch.nn.functional.layer_norm(x.view(-1, 8), [8], torch.ones_like(bias), bias).sum().backward()
        assert bias.grad.tolist() == [2048] * 8


def test_the_gradient_of_a_smoothed_loss_is_accurate():
    with check_quietly():
        logits, target = torch.randn(1, 32000, device="cuda"), torch.tensor([5], device="cuda")
        gradients = [
            torch.autograd.grad(torch.nn.functional.cross_entropy(x, target, label_smoothing=0.2), x)[0].double()
            for x in (logits.double().requires_grad_(), logits.requires_grad_())
        ]
        torch.testing.assert_close(*gradients, rtol=3e-6, atol=1e-10)


def test_a_16_bit_loss_is_summed_in_32_bits():
    with check_quietly():
        x, labels = torch.full((2048, 2), -7.5, device="cuda").bfloat16(), torch.zeros(2048, device="cuda").long()
        assert torch.nn.functional.nll_loss(x, labels).item() == 7.5


class AllocateInBackward(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x * 2

    @staticmethod
    def backward(_, gradient):
        assert eval("gradient.is_cuda", {"gradient": gradient, "__name__": "user"})
        return gradient * torch.full((4,), 2.0, device="cuda")


def test_a_custom_backward_function_has_the_device():
    with check_quietly():
        x = torch.ones(4, device="cuda", requires_grad=True)
        AllocateInBackward.apply(x).sum().backward()
        assert x.grad.tolist() == [2] * 4


class ReturnInFloat32(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(_, x):
        return x @ x


def test_autocast():
    with check_quietly():
        x = torch.ones(4, 4, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            product = x @ x
            assert (product.dtype, torch.is_autocast_enabled("cuda")) == (torch.bfloat16, True)
            assert ReturnInFloat32.apply(product).dtype is torch.float32
            widened = product.softmax(0), product.sum(), product**2, torch.nn.functional.layer_norm(product, [4])
            assert {result.dtype for result in widened} == {torch.float32}
            assert product.sum(dtype=torch.float16).dtype is torch.float16
            assert torch.addcmul(product, product, x).dtype is (x.cpu() @ x.cpu()).dtype is torch.float32
        assert (x @ x).dtype is torch.float32


@torch.library.custom_op("tritonkit_test::gather_on_cuda", mutates_args=(), device_types="cuda")
def gather_on_cuda(table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    gather_elements[(1,)](table, indices, out := torch.empty(4, device="cuda"))
    return out


@pytest.mark.filterwarnings("ignore:.*Overriding a previously registered kernel", "ignore:Warning only once")
@pytest.mark.parametrize("name", ["neg", "negative"])  # The second is a composite operator.
def test_an_override_of_a_cuda_kernel_runs_only_for_device_tensors(name):
    def increment(x):
        fallback_keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CompositeExplicitAutograd)
        result = torch.ops.aten._to_copy.default.redispatch(fallback_keys, x, device=torch.device("cuda"))
        increment_elements[(1,)](result)
        return result

    function, host = getattr(torch, name), torch.ones(4, requires_grad=True)
    with check_quietly() as report:
        with torch.library._scoped_library("aten", "IMPL") as library:
            exec("library.impl(name, increment, 'CUDA')", {"__name__": "user"}, locals())
            assert function(torch.ones(4, device="cuda")).tolist() == [2] * 4
            assert torch.autograd.grad(function(host).sum(), host)[0].tolist() == [-1] * 4
        assert function(torch.ones(4, device="cuda")).tolist() == [-1] * 4
    assert (report.launches, report.findings, report.unchecked) == (1, [], [])


def test_a_custom_operator_with_only_a_cuda_kernel():
    with check_quietly() as report:
        out = gather_on_cuda(torch.arange(8.0, device="cuda"), torch.tensor([7, 0, 2, 2], device="cuda"))
        assert out.tolist() == [7, 0, 2, 2]
    assert (report.launches, report.findings, report.unchecked) == (1, [], [])


def gather_with_new_tensors(table):
    gather_elements[(1,)](table * 2, torch.arange(4, device="cuda"), out := torch.empty(4, device="cuda"))
    return out


@pytest.mark.parametrize("dispatch_key", ["CompositeImplicitAutograd", "Autograd"])
def test_every_python_kernel_of_a_custom_operator_has_the_device(dispatch_key):
    with check_quietly() as report, torch.library._scoped_library("tritonkit_scoped", "DEF") as library:
        library.define("gather(Tensor table) -> Tensor")
        library.impl("gather", gather_with_new_tensors, dispatch_key)
        assert torch.ops.tritonkit_scoped.gather(torch.ones(4, device="cuda")).tolist() == [2] * 4
    assert (report.launches, report.findings, report.unchecked) == (1, [], [])


def test_a_tensor_subclass_has_the_device():
    class GatheringTensor(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return (gather_with_new_tensors if function is torch.neg else function)(*args, **kwargs or {})

    with check_quietly() as report:
        assert torch.neg(torch.ones(4, device="cuda").as_subclass(GatheringTensor)).tolist() == [2] * 4
    assert (report.launches, report.findings) == (1, [])


def test_opcheck_and_autocast_of_a_custom_operator():
    @torch.library.custom_op("tritonkit_test::double_on_cuda", mutates_args=(), device_types="cuda")
    def double_on_cuda(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double_on_cuda.register_fake(torch.empty_like)
    double_on_cuda.register_autocast("cuda", torch.float16)
    with check_quietly():
        x = torch.ones(4, device="cuda")
        results = torch.library.opcheck(double_on_cuda, (x,), test_utils=("test_schema", "test_faketensor"))
        with torch.autocast("cuda"):
            assert double_on_cuda(x).dtype is torch.float16
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.skipif(ON_GPU, reason="on a GPU, replays are listed as unchecked")
class TestGraphs:
    def test_only_a_replay_runs_the_work(self):
        with check_quietly() as report:
            x, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                assert torch.cuda.is_current_stream_capturing()
                increment_elements[(1,)](x)
                x.mul_(2)
                y = gather_on_cuda(x * 10, torch.arange(4, device="cuda").flip(0)).view(2, 2).sum(0)
            assert (x.tolist(), report.launches) == ([0] * 4, 0)
            x.copy_(torch.arange(4))
            graph.replay()
            assert (x.tolist(), y.tolist()) == ([2, 4, 6, 8], [120, 80])
            graph.replay()
            assert (x.tolist(), y.tolist()) == ([6, 10, 14, 18], [280, 200])
        assert (report.launches, report.findings, report.unchecked) == (4, [], [])

    def test_a_tensor_of_the_capture_may_be_freed_after_a_replay(self):
        with check_quietly() as report:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                increment_elements[(1,)](x := torch.zeros(4, device="cuda"))
            graph.replay()
            del x, graph
            gc.collect()
        assert (report.launches, report.findings, report.unchecked) == (1, [], [])

    @pytest.mark.parametrize("fault", ["", "index", "freed"])
    def test_a_replay_is_checked_with_its_own_data(self, fault):
        with check_quietly() as report:
            table, out = torch.zeros(9, device="cuda")[1:], torch.zeros(4, device="cuda")
            indices, graph = torch.arange(4, device="cuda"), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                gather_elements[(1,)](table, indices, out)
                capture_line = sys._getframe().f_lineno - 1
            graph.replay()
            assert report.findings == []
            indices.fill_(-1 if fault == "index" else 7)
            if fault == "freed":
                del out
                gc.collect()
            graph.replay()
        accesses = [(finding.kind, finding.accesses[0].argument) for finding in report.findings]
        expected = {"": [], "index": [("out-of-bounds", "table")], "freed": [("out-of-bounds", "out")]}[fault]
        assert (accesses, report.unchecked) == (expected, [])
        for launch in (launch for finding in report.findings for launch in finding.launches):
            assert (launch.replay, launch.stack[0].line) == (2, capture_line)

    @pytest.mark.parametrize("is_freed", [False, True])
    def test_a_descriptor_does_not_keep_its_tensor_alive(self, is_freed):
        with check_quietly() as report:
            x, graph = torch.zeros(16, device="cuda"), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                fill_tile[(1,)](TensorDescriptor.from_tensor(x, [16]))
            x = None if is_freed else x
            graph.replay()
        assert ([finding.kind for finding in report.findings], report.unchecked) == (["out-of-bounds"] * is_freed, [])
        assert is_freed or x.tolist() == [1] * 16

    @pytest.mark.parametrize("is_temporary", [False, True])
    def test_only_a_temporary_is_uninitialized_in_every_replay(self, is_temporary):
        with check_quietly() as report:
            indices, out = torch.arange(4, device="cuda"), torch.zeros(4, device="cuda")
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                table = torch.empty(4, device="cuda").index_fill_(0, indices, 1)
                gather_elements[(1,)](table, torch.arange(4, device="cuda"), out)
                table = None if is_temporary else table
            graph.replay()
            assert report.findings == []
            indices.zero_()
            graph.replay()
        assert [finding.kind for finding in report.findings] == ["uninitialized-read"] * is_temporary

    @pytest.mark.skipif(ON_GPU, reason="the race is in the emulated replay's streams")
    @pytest.mark.parametrize("is_joined", [False, True])
    def test_a_replay_has_the_streams_of_its_capture(self, is_joined):
        with check_quietly() as report:
            x, side_stream = torch.zeros(4, device="cuda"), torch.cuda.Stream()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                side_stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side_stream):
                    increment_elements[(1,)](x)
                if is_joined:
                    torch.cuda.current_stream().wait_stream(side_stream)
                increment_elements[(1,)](x)
                torch.cuda.current_stream().wait_stream(side_stream)
            graph.replay()
            graph.replay()
            assert x.tolist() == [4] * 4
        expected = set() if is_joined else {"stream-race"}
        assert ({finding.kind for finding in report.findings}, report.unchecked) == (expected, [])

    def test_a_captured_operation_does_not_keep_its_tensor_alive(self):
        with check_quietly() as report:
            x, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                increment_elements[(1,)](x.mul_(2))
            del x
            graph.replay()
        assert [finding.kind for finding in report.findings] == ["out-of-bounds"] * 2
        assert ["torch.mul_ on a tensor that was freed" in item.reason for item in report.unchecked] == [True]


@pytest.mark.skipif(ON_GPU, reason="a GPU reports the reuse itself")
@pytest.mark.parametrize("remedy", ["", "record_stream", "wait", "allocate on the side stream"])
@pytest.mark.parametrize("next_size", [0, 2, 4])
def test_reuse_of_a_tensor_that_is_freed_during_a_launch_on_another_stream(remedy, next_size):
    with check_quietly() as report:
        side_stream, x = torch.cuda.Stream(), torch.zeros(4, device="cuda")
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            x = x.clone() if remedy == "allocate on the side stream" else x
            increment_elements[(1,)](x)
        if remedy == "record_stream":
            x.record_stream(side_stream)
        if remedy == "wait":
            torch.cuda.current_stream().wait_stream(side_stream)
        del x
        torch.ones(next_size, device="cuda")
    assert ["record_stream" in finding.message for finding in report.findings] == [True] * (
        not remedy and next_size == 4
    )
    assert ["was freed" in item.reason for item in report.unchecked] == [True] * (not remedy and next_size == 2)


@pytest.mark.skipif(ON_GPU, reason="a GPU has no such limit")
def test_a_backward_pass_on_the_stream_of_its_forward_pass_is_checked():
    with check_quietly() as report:
        x, side_stream = torch.ones(4, device="cuda", requires_grad=True), torch.cuda.Stream()
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            increment_elements[(1,)](torch.ones(4, device="cuda"))
            x.sin().sum().backward()
    assert (report.findings, report.unchecked) == ([], [])


def test_a_compiled_function_that_uses_streams():
    @torch.compile(backend="eager")
    def increment_on_stream(x, stream):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            increment_elements[(1,)](x)
        torch.cuda.current_stream().wait_stream(stream)
        return x * 2

    with check_quietly() as report:
        assert increment_on_stream(torch.ones(4, device="cuda"), torch.cuda.Stream()).tolist() == [4] * 4
    assert (report.launches, report.findings, report.unchecked) == (1, [], [])


def test_a_launch_after_a_graph_break_is_not_traced():
    @torch.compile(backend="eager")
    def double_and_increment(x):
        increment_elements[(1,)](y := x * 2)
        return y + 1

    with check_quietly() as report:
        assert double_and_increment(torch.ones(4, device="cuda")).tolist() == [4] * 4
    assert (report.launches, report.findings, report.unchecked) == (1, [], [])


@pytest.mark.skipif(ON_GPU, reason="only emulated tensors can lose their device")
@pytest.mark.parametrize("use", ["keyword", "untagged after", "untagged before"])
def test_a_stream_race_with_any_torch_operation_is_never_clean(use):
    with check_quietly() as report:
        x = torch.zeros(4, device="cuda")
        torch.cuda.synchronize()
        if use == "untagged before":
            with torch._C.DisableTorchFunction():
                x.sum()
        with torch.cuda.stream(torch.cuda.Stream()):
            increment_elements[(1,)](x)
        if use == "untagged after":
            with torch._C.DisableTorchFunction():
                x.sum()
        if use == "keyword":
            torch.add(input=x, other=x)
        torch.cuda.synchronize()
    actual = {finding.kind for finding in report.findings}, ["host tensor" in item.reason for item in report.unchecked]
    assert actual == (({"stream-race"}, []) if use == "keyword" else (set(), [True]))


def test_an_untagged_use_that_is_ordered_with_every_launch_is_not_listed():
    with check_quietly() as report:
        x = torch.zeros(4, device="cuda")
        for stream in torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Stream():
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                increment_elements[(1,)](x)
                with torch._C.DisableTorchFunction():
                    x.sum()
    assert (report.findings, report.unchecked) == ([], [])


def test_process_group_that_names_nccl(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed = torch.distributed
    with check_quietly() as report:
        x = torch.ones(4, device="cuda")
        distributed.init_process_group(
            "nccl", store=distributed.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda", 0)
        )
        try:
            increment_elements[(1,)](x)
            distributed.all_gather_into_tensor(gathered := torch.zeros_like(x), x)
            distributed.all_reduce(gathered, group=distributed.new_group(backend="nccl"))
            increment_elements[(1,)](gathered)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2).cuda(), device_ids=[0])
            assert model(gathered).shape == (2,)
        finally:
            distributed.destroy_process_group()
    assert (gathered.tolist(), report.findings, report.unchecked) == ([3] * 4, [], [])


def list_kinds(report):
    assert report.unchecked == []
    return sorted({finding.kind for finding in report.findings})


@pytest.mark.skipif(ON_GPU, reason="it tests the emulated streams")
@pytest.mark.parametrize(
    ("statement", "is_blocking"),
    [
        ("x[x > 0]", True),
        ("x[torch.zeros(1, dtype=torch.long, device='cuda')]", False),
        ("x.unique()", True),
        ("torch.where(x > 0)", True),
        ("torch.where(x > 0, x, x)", False),
        ("torch.tensor([1], device='cuda')", True),
        ("torch.ones(4).pin_memory().to('cuda', torch.float32, False)", True),
        ("torch.ones(4).pin_memory().to('cuda', torch.float32, True)", False),
        ("torch.nn.utils.get_total_norm([x])", False),
    ],
)
def test_only_an_operation_that_blocks_the_host_orders_two_streams(statement, is_blocking):
    with check_quietly() as report:
        x = torch.ones(4, device="cuda")
        eval(statement, {"torch": torch, "x": x, "__name__": "user"})
        with torch.cuda.StreamContext(torch.cuda.Stream()):
            increment_elements[(1,)](x)
    assert list_kinds(report) == ([] if is_blocking else ["stream-race"])


@pytest.mark.skipif(ON_GPU, reason="it tests the emulated graphs")
class TestCaptures:
    def test_work_on_a_stream_that_was_not_forked_runs_at_once(self):
        with check_quietly() as report:
            x, y = torch.zeros(4, device="cuda"), torch.zeros(4, device="cuda")
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                increment_elements[(1,)](x)
                with torch.cuda.stream(torch.cuda.Stream()):
                    assert not torch.cuda.is_current_stream_capturing()
                    increment_elements[(1,)](y.add_(1))
            torch.cuda.synchronize()
            graph.replay()
            graph.replay()
            graph.replay()
            assert (x.tolist(), y.tolist()) == ([3] * 4, [2] * 4)
        assert list_kinds(report) == []

    def test_a_host_scalar_is_captured_by_value(self):
        with check_quietly():
            x, factor = torch.ones(4, device="cuda"), torch.tensor(2.0)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = x.sum() * factor
            factor.fill_(5)
            graph.replay()
            assert y.item() == 8

    def test_a_conversion_is_captured_in_inference_mode(self):
        with check_quietly():
            with torch.inference_mode():
                x = torch.zeros(2, 2, device="cuda")
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), torch.cuda.MemPool().id):
                    y = x.to(torch.float16).t().reshape(4)
                x[0, 1] = 3
            graph.replay()
            assert y.tolist() == [0, 0, 3, 0]

    def test_an_operator_that_torch_overrides_in_python_is_replayed(self):
        with check_quietly():
            x = torch.zeros(1, 2, 2, device="cuda")
            x.bmm(x)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = x.bmm(x)
            x.fill_(3)
            graph.replay()
            assert y.tolist() == [[[18, 18], [18, 18]]]

    def test_operations_that_block_only_on_the_cpu(self):
        with check_quietly():
            x = torch.zeros(2, device="cuda", requires_grad=True)
            x.grad = torch.zeros(2, device="cuda")
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                torch.nn.utils.clip_grad_norm_([x], 1)
                classes = torch.nn.functional.one_hot(x.grad.argmax(), 2)
            x.grad[1] = 5
            graph.replay()
            assert (x.grad.tolist(), classes.tolist()) == (pytest.approx([0, 1]), [0, 1])

    @pytest.mark.parametrize("wait", ["x.cpu()", "x.tolist()", "torch.cuda.synchronize()"])
    def test_the_host_cannot_wait_for_a_capture(self, wait):
        with check_quietly(), pytest.raises(RuntimeError, match="when stream is capturing"):
            x = torch.ones(4, device="cuda")
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                eval(wait, {"torch": torch, "x": x * 2, "__name__": "user"})


def test_a_memory_pool():
    with check_quietly() as report:
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            increment_elements[(1,)](x := torch.zeros(4, device="cuda"))
        assert x.tolist() == [1] * 4 and pool.id != torch.cuda.MemPool().id
    assert list_kinds(report) == []


def test_cpu_autocast_does_not_apply_to_the_device():
    with check_quietly(), torch.autocast("cpu", torch.bfloat16):
        x = torch.ones(2, 2, device="cuda")
        assert ((x @ x).dtype, (x.cpu() @ x.cpu()).dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.filterwarnings("ignore:.*set_default_tensor_type")
def test_the_default_tensor_type():
    with check_quietly():
        torch.set_default_tensor_type(torch.cuda.HalfTensor)
        try:
            assert evaluate_as_user("torch.ones(1).type()") == "torch.cuda.HalfTensor"
        finally:
            torch.set_default_tensor_type(torch.FloatTensor)
        assert evaluate_as_user("torch.ones(1).type()") == "torch.FloatTensor"


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_repeats_the_offset_of_the_generator(use_reentrant):
    offsets = []

    def advance_generator(x):
        offsets.append(torch.cuda.default_generators[0].get_offset())
        torch.cuda.default_generators[0].set_offset(offsets[-1] + 4)
        return x.sin()

    with check_quietly():
        x = torch.ones(4, device="cuda", requires_grad=True)
        checkpoint(advance_generator, x, use_reentrant=use_reentrant).sum().backward()
        assert [*offsets, torch.cuda.default_generators[0].get_offset()] == [offsets[0], offsets[0], offsets[0] + 4]


WRAPPER_SOURCE = """
class Wrapper(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.neg.default:
            return cls(gather(args[0].inner))
        return cls(function(args[0].inner, *args[1:], **kwargs or {}))

host = Wrapper(torch.ones(4))
result = -host.cuda()
locations = [tensor.is_cuda for each in (host, result, result.cpu()) for tensor in (each, each.inner)]
"""


def test_a_wrapper_subclass_has_the_device():
    variables = {"torch": torch, "gather": gather_with_new_tensors, "__name__": "user"}
    with check_quietly() as report:
        exec(WRAPPER_SOURCE, variables)
    assert variables["locations"] == [False, False, True, True, False, False]
    assert (variables["result"].inner.tolist(), report.launches, list_kinds(report)) == ([2] * 4, 1, [])


def test_a_16_bit_operator_that_the_cpu_lacks():
    with check_quietly():
        x = torch.ones(2, 2, dtype=torch.float16, device="cuda", requires_grad=True)
        (trace := torch.trace(x)).backward()
        assert (trace.dtype, trace.item(), x.grad.tolist()) == (torch.float16, 2, [[1, 0], [0, 1]])


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_16_bit_fourier_transform():
    with check_quietly():
        x = torch.arange(8, dtype=torch.float16, device="cuda")
        spectrum = torch.fft.rfft(x)
        assert spectrum.dtype is torch.complex32
        torch.testing.assert_close(torch.fft.irfft(spectrum), x, atol=0.01, rtol=0)


def test_a_histogram_of_integers():
    with check_quietly():
        counts = torch.histc(torch.tensor([0, 3, 3, 1], dtype=torch.int32, device="cuda"), bins=4, min=0, max=3)
        assert (counts.dtype, counts.is_cuda, counts.tolist()) == (torch.int32, True, [1, 1, 0, 2])


@pytest.mark.skipif(ON_GPU, reason="it tests the emulated streams")
@pytest.mark.parametrize("is_same_stream", [False, True])
def test_the_stream_argument_of_a_compiled_kernel(is_same_stream):
    with check_quietly() as report:
        with torch.cuda.stream(side_stream := torch.cuda.Stream()):
            x, handle = torch.zeros(4, device="cuda"), triton.runtime.driver.active.get_current_stream(0)
        assert handle == side_stream.cuda_stream
        increment_elements.warmup(x, grid=(1,))[(1, 1, 1)](x, stream=handle if is_same_stream else 0)
    assert list_kinds(report) == ([] if is_same_stream else ["stream-race"])


def test_a_module_moves_to_the_device_of_a_tensor():
    with check_quietly():
        assert evaluate_as_user("torch.nn.Linear(2, 2).to(torch.ones(1, device='cuda')).weight.is_cuda")


class GatherFunction(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return gather_with_new_tensors(x)

    @staticmethod
    def setup_context(*_):
        pass

    @staticmethod
    def backward(_, gradient):
        return GatherFunction.apply(gradient.contiguous())


def test_a_custom_function_has_the_device_under_a_transform():
    with check_quietly() as report:
        gradient = torch.func.grad(lambda x: GatherFunction.apply(x).sum())(torch.ones(4, device="cuda"))
        assert gradient.tolist() == [2] * 4
    assert (report.launches, list_kinds(report)) == (2, [])


def test_attention_with_a_causal_bias():
    with check_quietly():
        x = torch.ones(1, 1, 4, 8, device="cuda")
        out = torch.nn.functional.scaled_dot_product_attention(x[:, :, :2], x, x, causal_lower_right(2, 4))
        torch.testing.assert_close(out, x[:, :, :2])


def test_a_number_is_converted_in_inference_mode():
    with check_quietly(), torch.inference_mode():
        assert torch.ops.aten.to.dtype(1.5, torch.float16).item() == 1.5


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_keeps_its_own_kernel_in_inference_mode():
    with check_quietly(), torch.inference_mode():
        nested = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)])
        assert [part.shape for part in nested.reshape_as(nested).unbind()] == [(2, 4), (3, 4)]


@pytest.mark.parametrize(
    "copy_tensor", [lambda x: x.to(torch.float64), lambda x: x.t().contiguous(), lambda x: x.t().reshape(4)]
)
def test_a_copy_is_observed_in_inference_mode(copy_tensor):
    with check_quietly() as report, torch.inference_mode():
        x = torch.zeros(2, 2, device="cuda")
        increment_elements[(1,)](x)
        with torch.cuda.stream(torch.cuda.Stream()):
            x.to(torch.float32).contiguous().reshape(4)  # These are views.
            assert report.findings == []
            copy_tensor(x)
    assert list_kinds(report) == ["stream-race"]
