"""GSan's entry point: analyzes each launch, and runs it on the GPU or in the CPU executor."""

import functools
from collections.abc import Callable

import torch

from tritonkit.compiler.analysis.integer.guarded_cache import GuardedCache
from tritonkit.compiler.analysis.integer.tracing import get_present_value
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.errors import InvalidLaunch, UnsupportedKernel
from tritonkit.compiler.findings.records import Finding, UncheckedItem
from tritonkit.compiler.gsan.cpu.checker import CpuChecker
from tritonkit.compiler.gsan.gpu.checker import GpuChecker
from tritonkit.compiler.gsan.kernel_info import KernelInfo
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.launch_limits import check_launch_limits
from tritonkit.compiler.gsan.launch_values import LaunchValues, get_launch_reader
from tritonkit.compiler.gsan.options import Options
from tritonkit.compiler.gsan.overflow.predictor import OverflowPredictor
from tritonkit.compiler.gsan.streams.trackers import LaunchTracker
from tritonkit.compiler.gsan.uninitialized import record_empty_launch
from tritonkit.compiler.runtime.hooks.cuda_graphs import (
    get_capturing_graph,
    record_if_captured,
    require_no_graph_capture,
)
from tritonkit.compiler.runtime.hooks.launch import MAX_RETAINED_KERNELS

_MAX_REPEATED_LAUNCHES = 8192

type BackendFactory = Callable[[Callable[[Finding | UncheckedItem], None]], GpuChecker | CpuChecker]


@cache_per_kernel
def _get_analysis_cache(kernel_info: KernelInfo, options: Options, on_gpu: bool) -> GuardedCache[LaunchInfo]:
    return GuardedCache(has_general_cache=True)


class Sanitizer:
    """The global memory sanitizer of one check. Findings and unchecked items are passed to `publish`."""

    def __init__(
        self,
        options: Options,
        launch_tracker: LaunchTracker,
        publish: Callable[[Finding | UncheckedItem], None],
        *,
        on_gpu: bool,
        predict_overflow: bool,
        create_backend: BackendFactory | None = None,
    ) -> None:
        self._options, self._launch_tracker, self._publish = options, launch_tracker, publish
        self._on_gpu, self._predictor = on_gpu, OverflowPredictor(publish) if predict_overflow else None
        self._get_analysis_cache = functools.lru_cache(MAX_RETAINED_KERNELS)(
            lambda kernel_info: _get_analysis_cache(kernel_info, options, on_gpu)
        )
        self._get_reader = functools.lru_cache(MAX_RETAINED_KERNELS)(get_launch_reader)
        self._repeated_launches: dict[tuple[KernelInfo, LaunchValues], tuple[LaunchInfo, int]] = {}
        """Those of Inductor's kernels. A compiled graph usually repeats even its addresses, and then needs no guard."""
        self._launch_hashes: set[int] = set()  # Caching launches that never repeat would prolong garbage collections.
        create_backend = create_backend or (functools.partial(GpuChecker, options) if on_gpu else CpuChecker)
        self.backend = create_backend(publish)

    def run_launch(self, launch: Launch, before_launch: Callable[[], None] | None = None) -> None:
        """Run and check `launch`. `before_launch` is called just before the kernel starts, and raises to cancel it."""
        try:
            may_capture = self._on_gpu and launch.stream  # CUDA cannot capture the default stream.
            if may_capture and torch._C._cuda_isCurrentStreamCapturing() and not get_capturing_graph():
                require_no_graph_capture()
            arguments = (kernel := launch.kernel).signature.flatten_arguments(launch.args)
            kernel_info, values, storages, attributes = self._get_reader(kernel).read_launch(launch, arguments)
            repeated_launch = kernel.is_from_inductor and self._repeated_launches.get((kernel_info, values))
            launch_info, tensor_bytes = repeated_launch or self._create_launch_info(launch, kernel_info, values)
        except UnsupportedKernel as error:
            self._publish(UncheckedItem(launch.kernel.name, str(error)))
            if not self._on_gpu:
                raise
            record_if_captured(launch.kernel.name, None)  # A later check must list its replays too.
            launch.run_original()
            return
        if 0 in launch.grid:
            record_empty_launch(launch, launch_info, storages)
            self.backend.launch(launch, launch_info, arguments, before_launch)
            return
        launch_info = self._launch_tracker.prepare_launch(launch, launch_info, storages, attributes)
        try:
            self.backend.launch(launch, launch_info, arguments, before_launch)
        finally:  # The kernel does not depend on this work, so the GPU need not wait for it.
            self._launch_tracker.record_launch(launch, launch_info, storages, attributes)
            if self._predictor and not kernel.is_from_inductor:  # Inductor recompiles with 64-bit offsets.
                self._predictor.record_launch(launch_info, launch.context, tensor_bytes)
                if not self._on_gpu:
                    self._predictor.flush()

    def _create_launch_info(
        self, launch: Launch, kernel_info: KernelInfo, values: LaunchValues
    ) -> tuple[LaunchInfo, int]:
        cache = self._get_analysis_cache(kernel_info)
        template, (tensor_bytes,) = cache.find(values) or cache.add(
            values, functools.partial(self._analyze_launch, launch, kernel_info)
        )
        result = template.with_values(values), tensor_bytes
        if launch.kernel.is_from_inductor:
            self._cache_if_repeated((kernel_info, values), result)
        return result

    def _cache_if_repeated(self, key: tuple[KernelInfo, LaunchValues], result: tuple[LaunchInfo, int]) -> None:
        if (key_hash := hash(key)) in self._launch_hashes:
            self._repeated_launches[key], result[0].prepared_launches = result, {}
            return
        if len(self._launch_hashes) == _MAX_REPEATED_LAUNCHES:
            self._launch_hashes.clear()
            self._repeated_launches.clear()
        self._launch_hashes.add(key_hash)

    def _analyze_launch(
        self, launch: Launch, kernel_info: KernelInfo, values: LaunchValues
    ) -> tuple[LaunchInfo, tuple[int]]:
        """Return the `LaunchInfo` of `launch`, whose `values` may be traced, and the total size of its tensors."""
        if finding := check_launch_limits(launch.kernel, values[0], on_gpu=self._on_gpu):
            self._publish(finding)
            raise InvalidLaunch(f"{launch.kernel.name} was not launched: {finding.message}")
        launch_info = LaunchInfo(kernel_info, launch.kernel.get_parameter_names(launch.args), values, self._options)
        tensor_bytes = sum(extent.end - extent.start for extent in launch_info.extents.values())
        return launch_info.with_values(get_present_value(values)), (tensor_bytes,)

    def flush(self) -> None:
        """Wait for the pending launches, and publish their diagnostics."""
        self.backend.flush()
        if self._predictor:
            self._predictor.flush()
