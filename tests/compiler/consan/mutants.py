"""Generates mutants of tools/bench/workloads/specialized.py, each with one wait, arrive or fence removed or moved.

On a GPU with Triton 3.9, `python -m tritonkit.tests.compiler.consan.mutants` prints upstream ConSan's result for each
mutant. That output is stored in upstream.json.
"""

import ast
import functools
import importlib.util
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import triton
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tritonkit.tools.bench.workloads import specialized

SOURCE = inspect.getsource(specialized)
MATMUL_FUNCTIONS = ("_load_operands", "_multiply")
_SYNCHRONIZATION_PATTERN = re.compile(
    r"(\w+ = )?(mbarrier\.(wait|arrive|expect)|hopper\.(fence_\w+|\w+_wait)|tma\.store_wait)\("
)


def _iter_synchronization_statements(tree):
    for function in (node for node in tree.body if isinstance(node, ast.FunctionDef)):
        for parent in ast.walk(function):
            for index, statement in enumerate(getattr(parent, "body", [])):
                if _SYNCHRONIZATION_PATTERN.match(ast.unparse(statement)):
                    yield function.name, parent.body, index


def _has_dependency(statement, other):
    """Return whether either statement reads a name that the other assigns."""
    names = [
        {
            kind: {n.id for n in ast.walk(s) if isinstance(n, ast.Name) and isinstance(n.ctx, kind)}
            for kind in (ast.Load, ast.Store)
        }
        for s in (statement, other)
    ]
    return bool(names[0][ast.Load] & names[1][ast.Store] or names[1][ast.Load] & names[0][ast.Store])


def _apply_mutation(body, index, mutation):
    """Remove or move `body[index]`, and return whether that was possible."""
    statement = body[index]
    if mutation == "removed":
        if isinstance(statement, ast.Assign):  # Its result is used, so keep the wait but allow one pending group.
            statement.value.args[0] = ast.Constant(1)
        else:
            del body[index]
        return True
    other = index + (1 if mutation == "later" else -1)
    if other not in range(len(body)) or _has_dependency(statement, body[other]):
        return False
    body[index], body[other] = body[other], statement
    return True


@functools.cache
def generate_mutants():
    """Return the source of each distinct mutant, by name."""
    names_by_source = {}
    for statement_index in range(len(list(_iter_synchronization_statements(ast.parse(SOURCE))))):
        for mutation in ("removed", "earlier", "later"):
            tree = ast.parse(SOURCE)
            function, body, index = list(_iter_synchronization_statements(tree))[statement_index]
            name = (
                f"{function} #{statement_index} {ast.unparse(body[index]).split('.index')[0].split('(0')[0]} {mutation}"
            )
            if _apply_mutation(body, index, mutation):
                names_by_source.setdefault(ast.unparse(tree), name)
    return {name: source for source, name in names_by_source.items()}


def load_mutant(name, directory):
    path = Path(directory, "mutant.py")
    path.write_text(generate_mutants()[name])
    spec = importlib.util.spec_from_file_location("mutant", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def launch_kernel(kernels, kernel_name, device):
    """Launch `kernel_name` from the module `kernels`, and return the actual and the expected result."""

    def build_descriptor(tensor):
        return TensorDescriptor.from_tensor(
            tensor, [64, 64], gl.NVMMASharedLayout.get_default_for([64, 64], gl.float16)
        )

    shapes = (
        [(256, 192), (192, 64), (256, 64)] if kernel_name == "matmul" else [(128, 64), (320, 64), (320, 64), (128, 64)]
    )
    *inputs, out = tensors = [(torch.randn(shape, device=device) / 2).half() for shape in shapes]
    a, b, *rest = (tensor.float() for tensor in inputs)
    expected = a @ b if kernel_name == "matmul" else (a @ b.T).softmax(1) @ rest[0]
    getattr(kernels, kernel_name)[(2,)](*map(build_descriptor, tensors), *((2, 3) if kernel_name == "matmul" else (5,)))
    return out.float(), expected


def get_kernel_name(name):
    return "matmul" if name.startswith(MATMUL_FUNCTIONS) else "attention"


def _run_upstream_consan(name):
    """Return upstream ConSan's result for the mutant `name`.

    Upstream's first finding destroys the CUDA context, so each mutant runs in its own process, with a timeout.
    """
    try:
        process = subprocess.run(
            [sys.executable, "-m", __spec__.name, name], capture_output=True, text=True, timeout=60
        )
    except subprocess.TimeoutExpired:
        return "no answer"
    assertion = re.search(r"Assertion `(.*?)` failed", process.stdout + process.stderr)
    return (
        assertion[1] if assertion else "clean" if process.returncode == 0 else f"failed: {process.stderr.strip()[-80:]}"
    )


if __name__ == "__main__" and sys.argv[1:]:
    triton.knobs.compilation.instrumentation_mode = "consan"
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    with tempfile.TemporaryDirectory() as directory:
        launch_kernel(load_mutant(sys.argv[1], directory), get_kernel_name(sys.argv[1]), "cuda")
    torch.cuda.synchronize()
elif __name__ == "__main__":
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(_run_upstream_consan, generate_mutants())
        print(json.dumps(dict(zip(generate_mutants(), results, strict=True)), indent=1))
