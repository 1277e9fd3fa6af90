"""Hooks that run each autotuning candidate once under the active tool.

Neither the tool's overhead nor its diagnostics affect the configuration that the autotuner caches.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from triton.runtime.autotuner import Autotuner

from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.runtime.hooks.launch import bypass_interception, is_bypassed
from tritonkit.compiler.runtime.patching import SharedContext, hook_function, replace_attribute
from tritonkit.compiler.runtime.tool import active_tools

UNTIMED_DURATION = 1e30
"""Greater than any measured duration, but less than the infinity that marks a candidate that failed to compile."""
_QUANTILE_COUNT = 3  # In the result of `Autotuner._bench`.


@dataclass
class TuningRun:
    """The tuning of one kernel for one set of arguments."""

    arguments: dict[str, Any]  # `Autotuner.nargs`, which is a new object in each run.
    tool_state: Any = None
    is_finished: bool = False  # A tool sets it to skip the remaining candidates, which are then not even compiled.


@dataclass
class Candidate:
    """One configuration of a kernel that the user autotunes. Calling it runs the tuner's hooks and the kernel once."""

    call: Callable[[], None]
    kernel_name: str
    function: Callable[..., Any] | None  # The kernel's Python function. None for Inductor's copy of it.
    restored_names: Sequence[str]
    options: dict[str, Any]
    run: TuningRun

    def __call__(self) -> None:
        self.call()

    def is_kernel_of(self, launch: Launch) -> bool:
        if self.function is None:
            return launch.kernel.name == self.kernel_name
        return getattr(getattr(launch.kernel.compiled.src, "fn", None), "fn", None) is self.function


class _SkipDiskCache(Exception):
    """Unwinds `Autotuner.check_disk_cache` before it stores a result that includes untimed candidates."""


@SharedContext
@contextlib.contextmanager
def autotuner_hooks() -> Iterator[None]:
    untimed_tuners: set[Autotuner] = set()
    tuning_runs: dict[Autotuner, TuningRun] = {}
    provisional_entries: list[tuple[Autotuner, Any]] = []

    def benchmark_config(original: Callable[..., Any], tuner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
        measure_time, tool = tuner.do_bench, active_tools.current
        if not tool or is_bypassed():
            return original(tuner, *args, **kwargs)

        if not (run := tuning_runs.get(tuner)) or run.arguments is not tuner.nargs:
            run = tuning_runs[tuner] = TuningRun(tuner.nargs)

        if run.is_finished:
            untimed_tuners.add(tuner)
            return [2 * UNTIMED_DURATION] * _QUANTILE_COUNT

        def check_then_time(call: Callable[[], None], quantiles: Sequence[float]) -> Any:
            function, options = tuner.base_fn, kwargs["config"].all_kwargs()
            if tool.run_trial(Candidate(call, function.__name__, function, tuner.restore_value, options, run)):
                with bypass_interception():
                    return measure_time(call, quantiles=quantiles)
            untimed_tuners.add(tuner)
            return [UNTIMED_DURATION] * len(quantiles)

        with replace_attribute(tuner, "do_bench", check_then_time):
            return original(tuner, *args, **kwargs)

    def check_disk_cache(
        original: Callable[..., Any], tuner: Autotuner, key: Any, configs: Any, benchmark: Callable[[], None]
    ) -> bool:
        def benchmark_or_abort() -> None:
            benchmark()
            if tuner in untimed_tuners:
                raise _SkipDiskCache

        try:
            return bool(original(tuner, key, configs, benchmark_or_abort))
        except _SkipDiskCache:
            return False

    def run_tuner(original: Callable[..., Any], tuner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
        initial_cache_size = len(tuner.cache)
        try:
            return original(tuner, *args, **kwargs)
        finally:
            tuning_runs.pop(tuner, None)
            if tuner in untimed_tuners:
                untimed_tuners.remove(tuner)
                provisional_entries.extend((tuner, key) for key in list(tuner.cache)[initial_cache_size:])

    try:
        with (
            hook_function(Autotuner, "_bench", benchmark_config),
            hook_function(Autotuner, "check_disk_cache", check_disk_cache),
            hook_function(Autotuner, "run", run_tuner),
        ):
            yield
    finally:
        for tuner, key in provisional_entries:
            tuner.cache.pop(key, None)
