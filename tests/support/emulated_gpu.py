"""A device for `GpuChecker` that runs instrumented modules on the executor, and probes in the PTX interpreter."""

import contextlib
import ctypes
import itertools
import re
import weakref
from unittest import mock

import numpy as np
import torch

from tritonkit.compiler.analysis.partitions import find_partition, get_partitions
from tritonkit.compiler.compat.arguments import get_argument_address, get_base_tensor
from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.errors import KernelFailed
from tritonkit.compiler.executor.executor import (
    Deadlock,
    convert_arguments,
    execute_launch,
    execute_plain,
    iter_program_ids,
)
from tritonkit.compiler.executor.machine import Machine, Program
from tritonkit.compiler.executor.memory import Memory, find_live_storages
from tritonkit.compiler.executor.ops.memory import AssertionFailed
from tritonkit.compiler.executor.ptx.binding import Binding
from tritonkit.compiler.executor.ptx.interpreter import Frame, ProgramExit, Routine, compile_function
from tritonkit.compiler.executor.ptx.parser import parse_code, parse_function
from tritonkit.compiler.executor.registry import CallKind, implements
from tritonkit.compiler.executor.scheduler import interleave_coroutines
from tritonkit.compiler.executor.translation import translate_module
from tritonkit.compiler.gsan.gpu.probes.program_index import COPY_INDEX, READ_INDEX
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.syntax import split_top_level, unquote
from tritonkit.compiler.runtime.occupancy import get_resident_limit
from tritonkit.compiler.runtime.tensor_extents import EMPTY_ADDRESS

PROBE, TIMED_POLL = "emulated_gpu.probe", "emulated_gpu.timed_poll"
_PROBE_TEXT = re.compile(r"(\{ )?// \w+: |ld\.param\.")
_SECOND = 10**9  # The clock advances by this much in a round of the scheduler in which no program can progress,
_ROUND = 5 * 10**6  # and by this much in any other.
_TIMEOUT = 100 * _SECOND
_VECTOR_BYTES = 16
_grid_ids = itertools.count()
_lanes = weakref.WeakKeyDictionary()


class _PageTable:
    """An access faults unless its aligned vector touches a tensor. Its other elements are dropped."""

    def __init__(self, memory):
        self.memory = memory

    def observe_access(self, op, program, addresses, low, high, stored):
        if self.memory.find_region(low, high + 1):
            return None
        if (self.memory.find_region_indices(addresses & -_VECTOR_BYTES, 1) < 0).any():
            raise KernelFailed(f"{op.name} made an illegal memory access")
        return self.memory.find_region_indices(addresses, 1) >= 0


def _list_lanes(kernel, module, op, layouts):
    """Returns each lane's element indices, thread and block."""
    shape, pack, block_count = (
        op.result.type.shape,
        op.get_integer("packed_element"),
        module.top.get_integer("ttg.num-ctas"),
    )
    if shape:
        elements = layouts[op.result.type].list_elements(shape)
    else:
        elements = np.zeros((block_count, 32 * module.get_warp_count(op), 1), np.int64)
    elements = elements.reshape(*elements.shape[:2], -1, pack).transpose(2, 0, 1, 3)
    _, blocks, threads = np.indices(elements.shape[:3], np.uint64)
    entries = [region[0] for region in get_partitions(module)]
    earlier = entries[: entries.index(find_partition(op, module) or entries[0])]
    first_thread = 32 * sum(module.get_warp_count(entry.ops[0]) for entry in earlier)
    return elements.reshape(-1, pack), threads.reshape(-1) + first_thread, blocks.reshape(-1)


@implements(PROBE, call_kind=CallKind.PROGRAM)
def _prepare_probe(op):
    text, binding, (indices, threads, blocks) = op.get_string("asm_string"), Binding(op), _lanes[op]
    text = text.replace(COPY_INDEX, READ_INDEX)  # No register outlives a probe here.
    routine, block_count = Routine(parse_code(text), is_isolated=False), int(blocks.max()) + 1
    parameters = set(re.findall(r"\[(\w+_param_(\d+))\]", text))

    def run(program, *values):
        launch, registers = program.tool_state, binding.load_operands(values, indices)
        uniforms = {
            f"{name}+0": get_argument_address(launch.arguments[int(index)]) % 2**64 for name, index in parameters
        }
        for axis, index, size in zip("xyz", program.id, program.machine.grid, strict=True):
            uniforms |= {f"%clusterid.{axis}": index, f"%ctaid.{axis}": index}
            uniforms |= {f"%nclusterid.{axis}": size, f"%nctaid.{axis}": size * (block_count if axis == "x" else 1)}
        for name, value in (uniforms | {"%globaltimer": launch.clock, "%gridid": launch.grid_id}).items():
            registers[name].fill(value)
        registers["%tid.x"], registers["%ctaid.x"] = threads, blocks + program.id[0] * block_count
        routine.run(Frame(registers, len(indices), program.machine.memory, launch.functions))
        return binding.store_results(registers, indices)

    return run


@implements(TIMED_POLL, call_kind=CallKind.PROGRAM)
def _prepare_timed_poll(op):
    """The executor ends a poll with a timeout as soon as nothing can satisfy it."""

    def advance_clock(program, matched, timeout):
        program.tool_state.clock += 0 if matched.all() else int(timeout)

    return advance_clock


class _RunningLaunch:
    def __init__(self, functions, arguments):
        self.functions, self.arguments, self.clock = functions, arguments, _SECOND
        self.grid_id = next(_grid_ids)


class _LoadedKernel:
    def __init__(self, device, kernel, module):
        self._device, self._module = device, module
        probes = [op for op in module.top.walk() if _PROBE_TEXT.match(op.get_string("asm_string"))]
        layouts = kernel.compute_layouts(module, [op.result.type for op in probes if op.result.type.shape])
        for op in probes:
            op.name, _lanes[op] = PROBE, _list_lanes(kernel, module, op, layouts)
        for op in [op for op in module.top.walk() if op.name == "tt.atomic_poll" and len(op.operands) > 2]:
            Builder(op, after=True).emit_op(TIMED_POLL, [op.result, op.operands[2]])
        texts = split_top_level(module.top.attributes.get("llvm.module_asm", "[]")[1:-1])
        self._functions = {each.name: compile_function(each) for each in map(parse_function, map(unquote, texts))}
        self._follows_pointers = any(op.name == "tt.int_to_ptr" for op in kernel.module.top.walk())
        self._run_program = translate_module(module)

    def launch(self, launch, extra):
        arguments = [*launch.kernel.signature.flatten_arguments(launch.args), *extra]
        storages = [each.untyped_storage() for each in map(get_base_tensor, arguments) if each is not None]
        has_raw_pointers = any(hasattr(each, "data_ptr") and get_base_tensor(each) is None for each in arguments)
        storages += find_live_storages() if self._follows_pointers or has_raw_pointers else self._device.buffers
        memory = Memory(storages)
        values, state = convert_arguments(self._module, arguments), _RunningLaunch(self._functions, arguments)
        machine = Machine(launch.grid, memory, _PageTable(memory), values)

        def run_program(number, program_id):
            with contextlib.suppress(ProgramExit):
                yield from self._run_program(Program(machine, number, program_id, tool_state=state), *values)
            machine.change_count += 1

        launch.has_started = True
        programs = itertools.starmap(run_program, enumerate(iter_program_ids(launch.grid)))
        with np.errstate(all="ignore"), contextlib.suppress(AssertionFailed):  # A launch does not raise on a GPU.
            for waits in interleave_coroutines(
                machine, programs, lambda count: count < 100 or count < get_resident_limit(launch.kernel)
            ):
                state.clock += _SECOND if waits else _ROUND
                if state.clock > _TIMEOUT:
                    raise Deadlock(launch.kernel.name, waits)


class EmulatedGpu:
    def __init__(self):
        self.buffers = weakref.WeakSet()

    def _register(self, tensor):
        self.buffers.add(tensor.untyped_storage())
        return tensor

    def allocate_words(self, count, *, is_zeroed):
        return self._register(torch.full((count,), 0 if is_zeroed else -1, dtype=torch.int64, device="cpu"))

    def fill_words(self, address, count, value, stream):
        np.ctypeslib.as_array((ctypes.c_uint32 * (2 * count)).from_address(address)).fill(value)

    def allocate_host_bytes(self, count):
        return self._register(torch.zeros(count, dtype=torch.uint8, device="cpu"))

    def get_free_bytes(self):
        return 1 << 30

    def list_allocations(self, arguments):
        return np.array(
            sorted(
                [
                    (EMPTY_ADDRESS, EMPTY_ADDRESS),
                    *((each.start, each.end) for each in Memory(set(find_live_storages()) - set(self.buffers)).regions),
                ]
            )
        )

    def use_stream(self, stream):
        return contextlib.nullcontext()

    def get_current_stream(self):
        return 0

    def suspend_capture(self):
        return contextlib.nullcontext()

    def list_graph_pool_ranges(self):
        return []

    def run_unchecked(self, stream):
        def run_on_buffers(launch):
            execute_launch(launch, launch.kernel.signature.flatten_arguments(launch.args), Memory(self.buffers))

        return mock.patch.object(Launch, "run_original", run_on_buffers)

    def load_variant(self, kernel, plan_key, instrument):
        module, parameter_keys = instrument()
        return self.load_kernel(kernel, module) if parameter_keys else None, parameter_keys

    def load_kernel(self, kernel, module):
        return _LoadedKernel(self, kernel, module)

    def run_original(self, launch):
        execute_plain(launch)

    def record_event(self, stream):
        return lambda: True

    def synchronize(self):
        """A launch has ended when it returns."""

    synchronize_stream = synchronize


EMULATED_GPU = EmulatedGpu()
