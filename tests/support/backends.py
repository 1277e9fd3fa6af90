"""Runs test kernels under GSan on the executor, the emulated GPU or the GPU.

Each kernel that runs on the executor must also satisfy four invariants that need no GPU:

- its IR is unchanged by a round trip through the parser and the printer;
- its instrumented variant compiles to the same barriers, shared memory and vector accesses;
- the interval analysis covers every address that it accesses;
- no race is found at a site that is proved disjoint.
"""

import collections
import contextlib
import re

import torch
import triton

from tritonkit.compiler.analysis.integer.intervals import IntervalAnalysis
from tritonkit.compiler.analysis.memory_accesses import PointerAccess
from tritonkit.compiler.compat import mlir
from tritonkit.compiler.gsan.gpu.checker import GpuChecker
from tritonkit.compiler.gsan.gpu.instrument import instrument_kernel
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.listener import listeners
from tritonkit.compiler.gsan.options import Options
from tritonkit.compiler.gsan.overflow.sites import OVERFLOW_MARK
from tritonkit.compiler.gsan.plan import plan_instrumentation
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.ir.printer import to_text
from tritonkit.compiler.runtime.patching import set_environment_variable
from tritonkit.compiler.runtime.variants import compile_variant
from tritonkit.tools.checker.session import open_session
from tritonkit.tools.checker.settings import Settings

SHADOWED_OPTIONS = Options(
    prove_disjointness=False
)  # With the proof, most correct kernels have no shadow probe to test.
_PROBE = re.compile(
    r"\{ // (bounds|shadow|access_record|sync_record|spin|poison|condition|snapshot):.*?^\s*\}$",
    re.DOTALL | re.MULTILINE,
)
_verified_variants = set()


def instrument_launch(launch, options=SHADOWED_OPTIONS, poisoned_positions=()):
    """Return the module that a GPU would run for `launch`, and its instrumentation plan."""
    launch_info = LaunchInfo.from_launch(launch, options).with_poisoned_arguments(poisoned_positions)
    plan, _ = plan_instrumentation(launch_info, options, live_bytes=1 << 20)
    return instrument_kernel(launch_info.kernel_info, plan).module, plan


def assert_round_trip(kernel):
    original, target = kernel.compiled.asm["ttgir"], kernel.compiled.metadata.target
    assert mlir.to_custom_form(to_text(kernel.read_module()), target) == mlir.to_custom_form(original, target)


def _summarize_code(compiled):
    """Return the barrier count, shared bytes and global access instructions of `compiled`, ignoring its probes."""
    ptx = _PROBE.sub("", compiled.asm["ptx"])
    barrier_count = len(re.findall(r"\bbar(?:rier)?\.sync", ptx))
    instructions = set(re.findall(r"\b(?:(?:ld|st|atom)\.global|cp\.async\.c[ag])\S*", ptx))
    return barrier_count, compiled.metadata.shared, instructions


def _count_used_atomics(module):
    used = {operand for op in module.top.walk() for operand in op.operands}
    return sum(op.has_trait(Trait.ATOMIC) and not used.isdisjoint(op.results) for op in module.top.walk())


def _verify_variant(launch, options, poisoned_positions, allows_added_barriers):
    key = (launch.kernel, options, frozenset(poisoned_positions))
    if key not in _verified_variants:
        _verified_variants.add(key)
        assert_round_trip(launch.kernel)
        module = instrument_launch(launch, options, poisoned_positions)[0]
        actual, expected = map(_summarize_code, (compile_variant(launch.kernel, module), launch.kernel.compiled))
        if _count_used_atomics(module) > _count_used_atomics(launch.kernel.module):  # A `red` may become an `atom`.
            actual, expected = ({name for name in each[-1] if "atom" not in name} for each in (actual, expected))
        elif allows_added_barriers:
            actual, expected = actual[-1], expected[-1]
        elif any(op.name == "ttng.async_tma_scatter" for op in launch.kernel.module.top.walk()):
            actual, expected = actual[-1], expected[-1]  # Its NaN probe converts the layout of the row indices.
        elif any(op.name == "ttg.local_scatter" for op in launch.kernel.module.top.walk()):  # Its probe reads it back.
            actual, expected = actual[1:], expected[1:]
        elif actual[0] != expected[0]:  # LLVM may have unrolled a loop with barriers in only one of the two.
            with set_environment_variable("DISABLE_LLVM_OPT", "1"):
                modules = module, launch.kernel.read_module()
                actual, expected = (_summarize_code(compile_variant(launch.kernel, each)) for each in modules)
        assert actual == expected


class _ProofAuditor:
    """A `SanitizerListener` that records each proof that an execution contradicts."""

    def __init__(self, launches):
        self.launches, self.contradictions = launches, []
        self.poisoned_positions = collections.defaultdict(set)

    def on_cpu_launch(self, launch, launch_info):
        self.launches.append(launch)
        for index in launch_info.poison_sites:
            self.poisoned_positions[launch.kernel].update(launch_info.kernel_info.sites[index].origins)

    def on_cpu_access(self, launch_info, site, low, high):
        """A tensor that ends one byte before the end of the highest accessed element must not be proved enough."""
        is_marked = high >= OVERFLOW_MARK // 2  # The instrumentation computes such an address, not the kernel.
        if is_marked or not isinstance(site.access, PointerAccess) or len(site.origins) > 1:
            return
        if site.has_unknown_provenance:
            return
        launch = self.launches[-1]
        arguments = launch.kernel.signature.flatten_arguments(launch.args)
        start = arguments[site.origins[0]].data_ptr()
        insufficient_bytes = 1 << 62 if low < start else high - start + site.access.element_type.itemsize - 1
        intervals = IntervalAnalysis(launch_info.kernel_info.flow, arguments, launch.grid)
        if intervals.is_in_bounds(site.access, insufficient_bytes):
            self.contradictions.append(f"site {site.index} is proved to fit in {insufficient_bytes} bytes")

    def on_race(self, launch_info, site, *, is_between_threads):
        (alias_group,) = (group for group in launch_info.alias_groups if site.index in group.site_indices)
        disjointness = launch_info.prove_disjointness(alias_group)
        if disjointness.across_threads if is_between_threads else disjointness.across_programs:
            self.contradictions.append(f"site {site.index} races, and is proved disjoint")


class Backend:
    def __init__(self, device, emulated_gpu=None, options=SHADOWED_OPTIONS):
        """`emulated_gpu` runs the GPU's instrumented kernels on the CPU, instead of the CPU's own checker."""
        self.device, self.emulated_gpu, self.options = device, emulated_gpu, options
        self.launches = []
        torch.manual_seed(0)
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))

    @contextlib.contextmanager
    def check(self, target=None, options=None, *, allows_added_barriers=False, **keywords):
        options, auditor = options or self.options, _ProofAuditor(self.launches)
        settings = Settings(target, options, use_gpu=self.device == "cuda", **{"predict_overflow": False} | keywords)

        def create_emulated_checker(publish):
            return GpuChecker(options, publish, lambda: self.emulated_gpu)

        emulation = {"create_backend": create_emulated_checker, "get_device": lambda: self.emulated_gpu}
        with listeners.register(auditor), open_session(settings, **emulation if self.emulated_gpu else {}) as session:
            yield session.report
        assert auditor.contradictions == []
        for launch in self.launches:
            _verify_variant(launch, options, auditor.poisoned_positions[launch.kernel], allows_added_barriers)

    @contextlib.contextmanager
    def check_clean(self, target=None, expected_kinds=()):
        """Check the block, and assert that it has launches, and findings of only and all `expected_kinds`."""
        with self.check(target) as report:
            yield report
        assert ([each for each in report.findings if each.kind not in expected_kinds], report.unchecked) == ([], [])
        assert {finding.kind for finding in report.findings} == set(expected_kinds)
        assert report.launches

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(shape, device=self.device).to(dtype)

    def zeros(self, *shape, dtype=torch.float32):
        return torch.zeros(shape, device=self.device).to(dtype)

    def randint(self, low, high, *shape, dtype=torch.int32):
        return torch.randint(low, high, shape, device=self.device).to(dtype)

    def tensor(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype, device=self.device)
