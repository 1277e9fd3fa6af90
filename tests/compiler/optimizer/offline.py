"""Optimizes launches without a GPU, and runs the plain and the rewritten kernel on the executor."""

import contextlib

import torch

import tritonkit
from tritonkit.compiler.compat.targets import get_target_by_name
from tritonkit.compiler.executor.executor import create_memory, execute_launch
from tritonkit.compiler.ir.portable import normalize_amd_ops
from tritonkit.compiler.optimizer.assumptions import ASSUME_OP
from tritonkit.compiler.optimizer.kernel_optimizer import KernelOptimizer
from tritonkit.compiler.optimizer.options import Options
from tritonkit.compiler.optimizer.variant_selector import rewrite_kernel
from tritonkit.compiler.runtime.hooks.launch import intercept_launches
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver

IMMEDIATE = {"background": False, "measure": False}  # The first launch runs the variant.


class OfflineOptimizer:
    """Captures the launches made inside `optimize_offline(target)` instead of running them."""

    def __init__(self):
        self.launches, self._optimizers, self._rewritten_modules = [], {}, {}

    def capture_launch(self, launch_kernel):
        launch_kernel()
        return self.launches[-1]

    def get_optimizer(self, launch, **options):
        key = (launch.kernel, Options(**options))
        return self._optimizers.get(key) or self._optimizers.setdefault(key, KernelOptimizer(*key))

    def get_selector(self, launch, **options):
        """Return the selector for assumptions and scalar predicates alone."""
        return self.get_optimizer(launch, true_alignment=False, interior_tiles=False, **options).unaligned

    def select_variant(self, launch, **options):
        return self.get_selector(launch, **options).select_variant(launch)

    def get_valid_assumptions(self, launch, **options):
        selector = self.get_selector(launch, **options)
        return selector.get_assumptions(selector.evaluate_guard(launch.args, launch.grid))

    def build_fully_rewritten_module(self, launch):
        """Return the module with every rewrite that is valid for `launch`, and `llvm.assume` replaced by asserts."""
        key = (launch.kernel, tuple(self.get_valid_assumptions(launch)))
        if key not in self._rewritten_modules:
            module = rewrite_kernel(
                launch.kernel, self.get_valid_assumptions(launch), use_llvm_assumptions=True, scalar_predicates=True
            ).module
            self._rewritten_modules[key] = convert_assumptions_to_asserts(normalize_amd_ops(module))
        return self._rewritten_modules[key]

    def assert_same_results(self, launch_kernel):
        """Assert that both kernels write the same bytes, and return how many masks and loops have assumptions.

        The tensor arguments keep the kernel's results.
        """
        launch = self.capture_launch(launch_kernel)
        assert_same_bytes(launch, self.build_fully_rewritten_module(launch))
        return len(self.get_valid_assumptions(launch, invariant_offsets=False))


def assert_same_bytes(launch, module):
    """Assert that `module` writes the same bytes as the kernel of `launch`, on the executor."""
    arguments = launch.kernel.signature.flatten_arguments(launch.args)
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    initial_tensors, results = [tensor.clone() for tensor in tensors], []
    for edited_module in (None, module):
        for tensor, original in zip(tensors, initial_tensors, strict=True):
            tensor.copy_(original)
        memory = create_memory(arguments, include_live_tensors=False)
        execute_launch(launch, arguments, memory, edited_module=edited_module)
        results.append([tensor.numpy().tobytes() for tensor in tensors])
    assert results[0] == results[1]


def assert_bit_identical_on_gpu(launch, output):
    initial_output = output.clone()
    launch()
    expected = output.clone()
    output.copy_(initial_output)
    with tritonkit.optimize(**IMMEDIATE):
        launch()
    assert torch.equal(output.view(torch.uint8), expected.view(torch.uint8))


def convert_assumptions_to_asserts(module):
    for op in module.top.walk():
        if op.name == ASSUME_OP:
            op.name, op.properties = "tt.assert", {"message": '"an assumption is false"'}
    return module


@contextlib.contextmanager
def optimize_offline(target):
    optimizer = OfflineOptimizer()
    with (
        use_virtual_driver(get_target_by_name(target) if isinstance(target, str) else target),
        intercept_launches(optimizer.launches.append),
    ):
        yield optimizer
