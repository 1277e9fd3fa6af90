"""Prepares kernels for profiling, and loads recorded buffers, without a GPU."""

import json

import torch

from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.executor.executor import execute_plain
from tritonkit.compiler.proton.device.buffer_layout import BufferFormat, BufferShape
from tritonkit.compiler.proton.options import Options
from tritonkit.compiler.proton.preparation import prepare_kernel
from tritonkit.compiler.proton.profiler import ProfileAccumulator
from tritonkit.compiler.proton.recording import Recording
from tritonkit.compiler.proton.totals import ProbeCost
from tritonkit.compiler.runtime.hooks.launch import intercept_launches
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver
from tritonkit.tests.compiler.proton.record import CASES
from tritonkit.tests.support.capturing import MAX_SHARED_BYTES, capture_launch
from tritonkit.tests.support.data import get_data_path


def prepare_launch(launch, shared_budget=MAX_SHARED_BYTES, **options):
    options = Options(**options)
    prepared_kernel = prepare_kernel(launch.kernel, options.automatic_scopes)
    arguments = launch.kernel.signature.flatten_arguments(launch.args)
    record_count = prepared_kernel.get_record_count(arguments, launch.grid)
    return prepared_kernel, prepared_kernel.choose_buffer_shape(record_count, launch.grid, options, shared_budget)


def load_recording(name):
    """Return an empty accumulator for the kernel of case `name`, and the buffer that it wrote on an H100."""
    stored = json.loads(get_data_path(f"tests/compiler/proton/recordings/{name}.json").read_text())
    shape = BufferShape(**stored["shape"] | {"format": BufferFormat(**stored["shape"]["format"])})
    prepared_kernel, current_shape = prepare_launch(capture_launch(lambda: CASES[name][0]("cpu")))
    assert current_shape.format == shape.format, "the format has changed: run record.py on a GPU"
    with use_virtual_driver(TARGETS["sm_90"]):
        accumulator = ProfileAccumulator(prepared_kernel, ProbeCost(*stored["cost"]), torch.device("cpu"))
    return accumulator, Recording(shape, torch.tensor(stored["rows"]))


def add_recording(accumulator, recording):
    with intercept_launches(execute_plain):
        accumulator.add_recording(recording)


def load_profile(name):
    accumulator, recording = load_recording(name)
    add_recording(accumulator, recording)
    return accumulator.build_profile(10_000)
