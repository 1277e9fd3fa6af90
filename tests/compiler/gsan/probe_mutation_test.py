"""Each probe is needed for some finding on the emulated GPU, so a test fails if it stops reporting."""

import contextlib
import re
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.errors import KernelFailed
from tritonkit.compiler.gsan.gpu import instrument
from tritonkit.compiler.ir.syntax import quote
from tritonkit.tests.support.backends import Backend
from tritonkit.tests.support.emulated_gpu import EmulatedGpu

_GLOBAL_WRITE = re.compile(r"(@!?\w+ )?\b(st|atom|red)(\.\w+)*\.global[^;]*;")


class MutatedGpu(EmulatedGpu):
    """An emulated GPU that removes the global memory writes from the probes whose title starts with `title`."""

    def __init__(self, title):
        super().__init__()
        self.title = title

    def load_kernel(self, kernel, module):
        for op in module.top.walk():
            if op.get_string("asm_string").startswith(f"{{ // {self.title}"):
                op.properties["asm_string"] = quote(_GLOBAL_WRITE.sub("", op.get_string("asm_string")))
        return super().load_kernel(kernel, module)


@triton.jit
def store_program_id(out):
    tl.store(out + tl.arange(0, 128), tl.program_id(0))


@triton.jit
def reverse_in_place(x):
    indices = tl.arange(0, 128)
    tl.store(x + indices, tl.load(x + 127 - indices))


@triton.jit
def copy_block(x, out):
    tl.store(out + tl.arange(0, 128), tl.load(x + tl.arange(0, 128)))


@triton.jit(debug=True)
def require_positive(x):
    tl.device_assert(tl.load(x) > 0, "x must be positive")


@triton.jit
def wait_for_flag(flag):
    while tl.atomic_add(flag, 0) == 0:
        pass


@triton.jit
def count_under_lock(total, lock, RELEASE: tl.constexpr):
    while tl.atomic_cas(lock, 0, 1) != 0:
        pass
    tl.debug_barrier()
    tl.store(total, tl.load(total) + 1)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0, sem=RELEASE)


def create_flag():
    return torch.zeros(1, dtype=torch.int32)


# Keyed by probe title: a launch, and its expected finding kinds.
CASES = {
    "bounds": (lambda: store_program_id[(1,)](torch.zeros(100)), {"out-of-bounds"}),
    "shadow": (lambda: store_program_id[(2,)](torch.zeros(128)), {"global-race"}),
    "shadow: 1 x 8 bytes, programs and threads": (lambda: reverse_in_place[(1,)](torch.arange(128)), {"global-race"}),
    "poison": (lambda: copy_block[(1,)](torch.empty(128), torch.zeros(128)), {"uninitialized-read"}),
    "condition": (lambda: require_positive[(1,)](torch.zeros(1)), {"assertion-failure"}),
    "snapshot": (lambda: copy_block[(1,)](torch.full([128], torch.nan), torch.zeros(128)), {"nan-input"}),
    "spin": (lambda: wait_for_flag[(1,)](create_flag()), {"deadlock"}),
    "access_record": (lambda: count_under_lock[(3,)](torch.zeros(1), create_flag(), "relaxed"), {"global-race"}),
    "sync_record": (lambda: count_under_lock[(3,)](torch.zeros(1), create_flag(), "release"), set()),
}


def find_kinds(gpu, launch):
    with Backend("cpu", gpu).check() as report, contextlib.suppress(KernelFailed):
        launch()
    assert report.unchecked == []
    return {finding.kind for finding in report.findings}


def test_every_probe_has_a_case():
    sources = Path(instrument.__file__).with_name("probes").glob("*.py")
    titles = {title for path in sources for title in re.findall(r'assemble_probe\(f?"(\w+):', path.read_text())}
    assert titles == {title.partition(":")[0] for title in CASES}


@pytest.mark.parametrize("title", CASES)
def test_disabling_a_probe_changes_the_findings(title):
    launch, expected_kinds = CASES[title]
    assert find_kinds(EmulatedGpu(), launch) == expected_kinds
    assert find_kinds(MutatedGpu(title), launch) != expected_kinds
