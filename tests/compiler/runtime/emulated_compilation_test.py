"""Without a GPU, `torch.compile` generates Triton kernels for the target, and they are checked."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import tritonkit

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU needs no emulation")


@pytest.fixture(autouse=True)
def reset_dynamo():
    torch._dynamo.reset()


@contextlib.contextmanager
def expect_kernels(cpu, *name_parts):
    """Assert that the block has no findings, and launches a distinct kernel for each of `name_parts`."""
    with cpu.check_clean():
        yield
        names = [kernel.name for kernel in {launch.kernel for launch in cpu.launches}]
        cpu.launches.clear()  # The backend would compile an instrumented variant of each.
    assert all(sum(part in name for name in names) >= name_parts.count(part) for part in name_parts), names


def is_cuda(tensor):
    return eval("tensor.is_cuda", {"tensor": tensor, "__name__": "user"})


def create_input(*shape, **options):
    return torch.randn(*shape, device="cuda", **options)


def assert_matches_eager(function, *inputs, reference=None, tolerance=1e-4, **options):
    """Compare the compiled `function` and its gradients with `reference`, which defaults to `function`."""
    actual, expected = torch.compile(function, fullgraph=True, **options)(*inputs), (reference or function)(*inputs)
    assert is_cuda(actual)
    if actual.requires_grad:
        gradient = torch.randn_like(actual)
        actual, expected = ((output, *torch.autograd.grad(output, inputs, gradient)) for output in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def test_traced_code_sees_the_device(cpu):
    def compute(x):
        assert x.is_cuda
        assert torch.cuda.is_available()
        assert torch.cuda.get_device_capability() == (9, 0)
        assert torch.cuda.get_device_properties(x.device).warp_size == 32
        return x.sin() + torch.arange(100, device=x.device) + torch.tensor([1.0], device="cuda")

    with expect_kernels(cpu, "triton_poi"):
        assert_matches_eager(
            compute, create_input(100), reference=lambda x: x.sin() + torch.arange(1, 101, device="cuda")
        )


def test_reductions_and_scans_forward_and_backward(cpu):
    with expect_kernels(cpu, "cumsum", "softmax_backward"):
        inputs = create_input(8, 32, requires_grad=True), create_input(32, 40, requires_grad=True)
        assert_matches_eager(lambda x, weight: (x @ weight).softmax(1).cumsum(1), *inputs)


def test_max_autotune_selects_a_matmul_template(cpu):
    with expect_kernels(cpu, "triton_tem"):
        inputs = (create_input(64, 64, dtype=torch.half) for _ in range(2))
        assert_matches_eager(lambda a, b: (a @ b).relu(), *inputs, tolerance=3e-2, mode="max-autotune")


@pytest.mark.parametrize("options", [{"cpp_wrapper": True}, {"triton.cudagraphs": True}])
def test_options_that_launch_from_native_code(cpu, options):
    with expect_kernels(cpu, "triton_poi"):
        assert_matches_eager(lambda x: -x, create_input(4), options=options)


def test_flex_attention_forward_and_backward(cpu):
    with expect_kernels(cpu, "triton_tem", "triton_tem"):
        mask = create_block_mask(lambda batch, head, row, column: row >= column, None, None, 128, 128, device="cuda")
        assert_matches_eager(
            lambda *inputs: flex_attention(*inputs, block_mask=mask),
            *(create_input(1, 1, 128, 16, requires_grad=True) for _ in range(3)),
            reference=lambda *inputs: functional.scaled_dot_product_attention(*inputs, is_causal=True),
        )


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_uncompiled_flex_attention_after_a_real_backward_pass():
    torch.ones(1, requires_grad=True).backward()  # Autograd starts a thread for each device that it has by then.
    with tritonkit.check(quiet=True):
        x = create_input(1, 1, 16, 16, requires_grad=True)
        outputs = flex_attention(x, x, x), functional.scaled_dot_product_attention(x, x, x)
        torch.testing.assert_close(*((output, torch.autograd.grad(output.sum(), x)) for output in outputs))


def test_a_function_is_compiled_for_each_device_and_target(cpu):
    get_offset = torch.compile(lambda x: x + (1 if x.is_cuda else 2), fullgraph=True, backend="aot_eager")
    with cpu.check():
        assert [get_offset(torch.zeros(1, device=device)).item() for device in ("cuda", "cpu", "cuda")] == [1, 2, 1]
    assert get_offset(torch.zeros(1)).item() == 2
    negate = torch.compile(lambda x: -x)
    for target, architecture in ("sm_80", 80), ("sm_90", 90), ("gfx942", "gfx942"):
        with cpu.check_clean(target):
            negate(create_input(4))
            assert cpu.launches.pop().kernel.compiled.metadata.target.arch == architecture
            cpu.launches.clear()


@triton.jit
def increment_elements(x, COUNT: tl.constexpr):
    j = tl.arange(0, COUNT)
    tl.store(x + j, tl.load(x + j) + 1)


def test_a_fault_in_a_traced_kernel_is_reported():
    @torch.compile(fullgraph=True)
    def double_and_increment(x):
        increment_elements[(1,)](y := x * 2, 8)
        return y

    with tritonkit.check(quiet=True) as report:
        double_and_increment(create_input(4))
    assert ({finding.kind for finding in report.findings}, report.unchecked) == ({"out-of-bounds"}, [])


@pytest.mark.parametrize("waits", [False, True])
def test_a_stream_race_with_a_generated_kernel(waits):
    negate = torch.compile(lambda x: -x)
    with tritonkit.check(quiet=True, predict_overflow=False) as report:
        x, side_stream = create_input(4), torch.cuda.Stream()
        negate(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(side_stream):
            increment_elements[(1,)](x, 4)
        if waits:
            torch.cuda.current_stream().wait_stream(side_stream)
        negate(x)
        torch.cuda.synchronize()
    assert ([finding.kind for finding in report.findings], report.unchecked) == (["stream-race"] * (not waits), [])


def test_a_compiled_function_in_a_cuda_graph(cpu):
    negate = torch.compile(lambda x: -x)
    with cpu.check_clean():
        x, graph = create_input(4), torch.cuda.CUDAGraph()
        negate(x)
        with torch.cuda.graph(graph):
            y = negate(x)
        x.fill_(3)
        graph.replay()
        assert y.tolist() == [-3] * 4


@pytest.mark.parametrize("backend_name", ["eager", "aot_eager", "inductor"])
def test_a_conditional_that_names_the_device(backend_name):
    def add_or_negate(x):
        return torch.cond(x.sum() > 0, lambda x: x + torch.ones(4, device="cuda"), lambda x: -x, (x,))

    with tritonkit.check(quiet=True):
        compiled = torch.compile(add_or_negate, fullgraph=True, backend=backend_name)
        assert compiled(torch.ones(4, device="cuda")).tolist() == [2] * 4


def test_a_compiled_function_that_selects_the_device(cpu):
    @torch.compile(fullgraph=True)
    def negate(x):
        with torch.cuda.device(x.device), torch.accelerator.device_index(0):
            return -x

    with cpu.check_clean():
        assert negate(torch.ones(4, device="cuda")).tolist() == [-1] * 4


def test_the_generator_state_is_real_under_a_fake_mode():
    with tritonkit.check(quiet=True):
        expected = torch.cuda.get_rng_state()
        with torch._subclasses.FakeTensorMode():
            torch.cuda.set_rng_state(state := torch.cuda.get_rng_state())
            torch.cuda.default_generators[0].clone_state()
        assert torch.equal(state, expected)


def test_a_compiled_checkpoint_repeats_its_dropout_mask():
    @torch.compile(fullgraph=True)
    def square_dropout(x):
        return torch.utils.checkpoint.checkpoint(lambda x: functional.dropout(x) ** 2, x, use_reentrant=False)

    with tritonkit.check(quiet=True):
        x = torch.ones(64, device="cuda", requires_grad=True)
        (y := square_dropout(x)).sum().backward()
        assert torch.equal(x.grad, 2 * y)
