"""Analyzes launches without running them."""

import functools

import torch

from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.performance.analyzer import KernelAnalyzer
from tritonkit.compiler.performance.hardware import get_nominal_hardware
from tritonkit.compiler.performance.summary import summarize_kernel
from tritonkit.compiler.runtime.hooks.cuda_emulation.device import emulate_cuda
from tritonkit.compiler.runtime.hooks.launch import intercept_launches
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver


def summarize_launches(launch_kernels, target="sm_90"):
    """Return the summary of the one kernel that `launch_kernels` launches. An error of the analysis propagates."""
    get_analyzer, kernels = functools.cache(lambda kernel: KernelAnalyzer(kernel, TARGETS[target])), set()

    def analyze_launch(launch):
        kernels.add(launch.kernel)
        get_analyzer(launch.kernel).select_group(launch).add_launches(launch.program_count, is_eager=True)

    with use_virtual_driver(TARGETS[target]), intercept_launches(analyze_launch):
        if torch.cuda.is_available():
            launch_kernels()
        else:
            with emulate_cuda(TARGETS[target]):
                launch_kernels()
    (kernel,) = kernels
    return summarize_kernel(get_analyzer(kernel).get_workloads(), get_nominal_hardware(TARGETS[target]), None)


def find_line(summary, text):
    (line,) = (line for line in summary.lines if text in line.source)
    return line
