"""Records the buffers in recordings/ on a GPU: `python -m tritonkit.tests.compiler.proton.record DIRECTORY`."""

import dataclasses
import json
import sys
from pathlib import Path
from unittest import mock

import torch

from tritonkit.compiler.proton import preparation
from tritonkit.compiler.proton.calibration import measure_probe_cost
from tritonkit.compiler.proton.options import Options
from tritonkit.compiler.proton.recording import record_launch
from tritonkit.compiler.runtime.hooks.launch import intercept_launches
from tritonkit.tests.compiler.proton.delays import delays
from tritonkit.tools.bench.workloads.problems import PROBLEMS


def launch_delays(device):
    delays[(3,)](torch.zeros(3, dtype=torch.int32, device=device), 4, 20_000, 2, num_warps=2)


# By name: a function that launches the kernel, and the maximum number of records per warp.
CASES = {
    "delays": (launch_delays, 4096),
    "delays_dropped": (launch_delays, 7),
    "specialized": (lambda device: PROBLEMS["matmul_specialized"](device, 256).launch(), 4096),
}


def main(output_directory):
    for name, (launch, max_records) in CASES.items():
        launches = []
        with intercept_launches(launches.append):
            launch("cuda")
        prepared_kernel = preparation.prepare_kernel(launches[0].kernel, False)
        with mock.patch.object(preparation, "_MAX_RECORDS", max_records):
            shape, rows = [record_launch(launches[0], prepared_kernel, Options()) for _ in ("cold", "warm")][-1]
        stored = {
            "gpu": torch.cuda.get_device_name(),
            "cost": measure_probe_cost(0),
            "shape": dataclasses.asdict(shape),
        }
        Path(output_directory, f"{name}.json").write_text(json.dumps(stored | {"rows": rows.tolist()}) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
