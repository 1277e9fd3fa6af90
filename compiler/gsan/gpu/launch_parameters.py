"""The instrumented variant for a launch, and the values of the parameters that instrumentation appends."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Hashable, Sequence
from typing import Any, NamedTuple

from tritonkit.compiler.analysis.integer.guarded_cache import GeneralCache, GuardedCache
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.gsan.gpu.device import Device, LoadedKernel, LoadedVariant
from tritonkit.compiler.gsan.gpu.instrument import format_plan_key, instrument_kernel
from tritonkit.compiler.gsan.gpu.poison_search import get_poison_searcher
from tritonkit.compiler.gsan.gpu.variant_cache import ParameterKey
from tritonkit.compiler.gsan.kernel_info import KernelInfo
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.launch_values import LaunchValues
from tritonkit.compiler.gsan.options import Options
from tritonkit.compiler.gsan.plan import InstrumentationPlan, ShadowLayout, count_sync_log_slots, plan_instrumentation
from tritonkit.compiler.gsan.shadow.cells import CELL_BYTES
from tritonkit.compiler.gsan.stored_analyses import create_general_cache

_report_keys = itertools.count(1)


@functools.lru_cache(maxsize=4096)
def _get_report_key(variant: LoadedKernel, private_padding: tuple[int, ...]) -> int:
    """Return a key for the report buffer.

    Launches with equal keys share the record of a violation, so they must agree on how it is diagnosed.
    """
    return next(_report_keys)


@cache_per_kernel
def _build_variant(kernel_info: KernelInfo, device: Device, plan: InstrumentationPlan) -> LoadedVariant | str:
    """Return the variant, or the error message if it cannot be built, so that the failure is cached too."""
    instrument = functools.partial(instrument_kernel, kernel_info, plan)
    try:
        return device.load_variant(kernel_info.kernel, format_plan_key(kernel_info, plan), instrument)
    except UnsupportedKernel as error:
        return str(error)


@cache_per_kernel
def _get_proved_site_sets(kernel_info: KernelInfo, plan: InstrumentationPlan, *key: Hashable) -> list[tuple[int, ...]]:
    """Return the `in_bounds_sites` of each variant whose plan is otherwise `plan`."""
    return []


def _reuse_variant_plan(kernel_info: KernelInfo, plan: InstrumentationPlan, *key: Hashable) -> InstrumentationPlan:
    """Return `plan`, or that of a loaded variant with more bounds probes. They cost less than a compilation."""
    if len(plan.in_bounds_sites) == len(kernel_info.sites):  # The original kernel may do.
        return plan
    site_sets = _get_proved_site_sets(kernel_info, plan._replace(in_bounds_sites=()), *key)
    if usable_sets := list(filter(set(plan.in_bounds_sites).issuperset, site_sets)):
        return plan._replace(in_bounds_sites=max(usable_sets, key=len))
    site_sets.append(plan.in_bounds_sites)
    return plan


def _compute_parameter_values(
    launch_info: LaunchInfo, plan: InstrumentationPlan, layouts: Sequence[ShadowLayout]
) -> tuple[dict[ParameterKey, int], int]:
    """Return the parameters that depend on the arguments, for a shadow at address 0, and the shadow's word count."""
    values = {
        (name, position): getattr(extent, name)
        for position, extent in launch_info.extents.items()
        for name in ("start", "end", "storage_start", "storage_end")
    }
    for position, _ in plan.level_counts:
        for n, level in enumerate(launch_info.extents[position].lattice.levels):
            fields = {"stride": level.stride, "reciprocal": ((1 << 64) - 1) // level.stride, "length": level.length}
            values |= {(f"{name}{n}", position): value for name, value in fields.items()}
    word_count = 0
    for index, (shadow, layout) in enumerate(zip(plan.shadows, layouts, strict=True)):
        first_granule = 0 if layout.first_granule is None else layout.first_granule
        values["cells", index] = word_count * CELL_BYTES - first_granule * shadow.cell_stride
        values["slots", index] = layout.cell_count
        for n, name in enumerate(shadow.side_words, 1):
            values[name, index] = (1 if shadow.is_interleaved else layout.cell_count) * CELL_BYTES * n
        word_count += layout.word_count
    return values, word_count


class LaunchParameters:
    """A variant and its appended parameters. Those not in `argument_keys` depend on the checker's buffers."""

    def __init__(
        self,
        device: Device,
        kernel_info: KernelInfo,
        plan: InstrumentationPlan,
        argument_keys: Container[ParameterKey],
        padded_outputs: list[int],
    ) -> None:
        if isinstance(result := _build_variant(kernel_info, device, plan), str):
            raise UnsupportedKernel(result)
        self._device, (self.variant, self.keys) = device, result
        self.padded_outputs = [
            position
            for position in padded_outputs
            if self.variant and not set(kernel_info.writing_sites[position]) <= set(plan.in_bounds_sites)
        ]
        self._cell_indices = [index for index, (name, _) in enumerate(self.keys) if name == "cells"]
        self._buffer_keys = [(index, key) for index, key in enumerate(self.keys) if key not in argument_keys]

    def launch_kernel(
        self,
        launch: Launch,
        values: Sequence[int],
        buffer_values: dict[ParameterKey, int],
        shadow_address: int,
        launch_index: int,
        private_padding: tuple[int, ...],
    ) -> None:
        """Start the variant with the `values` of a `PreparedLaunch`. `launch_index` is its index in its queue."""
        if not self.variant:
            self._device.run_original(launch)
            return
        buffer_values["launch", 0] = _get_report_key(self.variant, private_padding) << 32 | launch_index
        values = list(values)
        for index, key in self._buffer_keys:
            values[index] = buffer_values[key]
        for index in self._cell_indices:
            values[index] = (shadow_address + values[index]) % (1 << 64)
        self.variant.launch(launch, values)


class PreparedLaunch(NamedTuple):
    parameters: LaunchParameters
    values: tuple[int, ...]
    shadow_word_count: int
    sync_log_slot_count: int


class _LaunchPlan(NamedTuple):
    """The part of a `PreparedLaunch` that depends on no device. It goes with one output for each of `keys`."""

    plan: InstrumentationPlan
    keys: tuple[ParameterKey, ...]
    padded_outputs: list[int]
    depends_on_free_memory: bool


def _plan_launch(
    device: Device, launch_info: LaunchInfo, options: Options, has_shadows: bool, inputs: tuple[LaunchValues, int]
) -> tuple[_LaunchPlan, tuple[Any, ...]]:
    """Return the plan, and as outputs the parameters' values, the shadow's word count and the sync log's size."""
    launch_info, get_free_bytes = launch_info.with_values(inputs[0]), functools.cache(device.get_free_bytes)
    plan, layouts = plan_instrumentation(launch_info, options, inputs[1], get_free_bytes)
    if not has_shadows:
        plan, layouts = plan._replace(shadows=()), []
    slot_count = count_sync_log_slots(launch_info, plan) if layouts and launch_info.kernel_info.sync_sites else 0
    values, word_count = _compute_parameter_values(launch_info, plan, layouts)
    result = _LaunchPlan(plan, tuple(values), launch_info.find_padded_outputs(), get_free_bytes.cache_info().misses > 0)
    return result, (*values.values(), word_count, slot_count)


@cache_per_kernel
def _get_general_cache(kernel_info: KernelInfo, device: Device, *key: Hashable) -> GeneralCache[_LaunchPlan]:
    return create_general_cache(kernel_info, ("plan", *key), lambda result: not result.depends_on_free_memory)


@cache_per_kernel
def _get_plan_cache(kernel_info: KernelInfo, *key: Hashable) -> GuardedCache[LaunchParameters]:
    return GuardedCache(has_general_cache=True)


def _load_parameters(
    device: Device, launch_info: LaunchInfo, options: Options, has_shadows: bool, inputs: tuple[LaunchValues, int]
) -> tuple[LaunchParameters, tuple[Any, ...]]:
    """Return the fields of a `PreparedLaunch`, for the launch's values and live bytes in `inputs`."""
    kernel_info = launch_info.kernel_info
    cache = _get_general_cache(kernel_info, device, launch_info.requirements_key, launch_info.poison_sites, has_shadows)
    result, (*outputs, word_count, slot_count) = cache.get(
        inputs, functools.partial(_plan_launch, device, launch_info, options, has_shadows)
    )
    plan = _reuse_variant_plan(kernel_info, result.plan, device, options)
    values = dict(zip(result.keys, outputs, strict=True))
    if plan.poison_sites:
        values["poison_gate", 0] = get_poison_searcher(device).get_gate_address(kernel_info.kernel)
    parameters = LaunchParameters(device, kernel_info, plan, values, result.padded_outputs)
    return parameters, (tuple(values.get(key, 0) for key in parameters.keys), word_count, slot_count)


def prepare_launch(
    device: Device, launch_info: LaunchInfo, options: Options, live_bytes: int, *, has_shadows: bool = True
) -> PreparedLaunch:
    """Return the variant for a launch and its parameters. `live_bytes` is as for `plan_instrumentation`."""
    # The key of the requirements implies `options`.
    key = device, launch_info.requirements_key, launch_info.poison_sites, has_shadows
    cache, inputs = _get_plan_cache(launch_info.kernel_info, *key), (launch_info.values, live_bytes)
    parameters, outputs = cache.find(inputs) or cache.add(
        inputs, functools.partial(_load_parameters, device, launch_info, options, has_shadows)
    )
    return tuple.__new__(PreparedLaunch, (parameters, *outputs))  # Twice as fast as the constructor.
