"""Installs tritonkit as users do, into new virtual environments that already have torch and Triton, and uses it."""

import json
import os
import re
import subprocess
import sys
import timeit
import venv
import zipfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import pytest

from tritonkit.tests.integration.checkout import copy_checkout, list_source_files

_ERRORS_FOUND_STATUS = 66
_MAX_STARTUP_SECONDS = 0.3
_SHIPPED_PATH_PATTERN = re.compile(r"(__\w+__\.py$|compiler/|kernels/|tools/(?!bazel/|lint/))(?!(.*/)?BUILD\.bazel$)")


@dataclass(frozen=True)
class VirtualEnvironment:
    """A virtual environment in `directory`. Its commands run without the checkout on their import path."""

    directory: Path

    def run_command(self, program: str, *arguments: str | Path, status: int = 0) -> str:
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "BUILD_"))}
        result = subprocess.run(
            [self.directory / "venv/bin" / program, *arguments],
            cwd=self.directory,
            env=variables | {"TRITON_CACHE_DIR": str(self.directory / "cache")},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert result.returncode == status, result.stdout
        return result.stdout

    def read_json(self, name: str) -> Any:
        return json.loads((self.directory / name).read_text())


def _get_site_packages(distribution: str) -> Path:
    return Path(str(metadata.distribution(distribution).locate_file("")))


def _create_environment(directory: Path, triton_name: str) -> VirtualEnvironment:
    """Create an environment whose .pth file adds the locked torch and Triton, so pip finds but cannot modify them."""
    venv.create(directory / "venv", symlinks=True, with_pip=True)
    triton = metadata.distribution("triton")
    dist_info = directory / "preinstalled" / f"{triton_name}-{triton.version}.dist-info"
    dist_info.mkdir(parents=True)
    (dist_info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {triton_name}\nVersion: {triton.version}\n")
    (dist_info / "entry_points.txt").write_text(
        triton.read_text("entry_points.txt") or ""
    )  # Registers Triton's backends.
    (directory / "preinstalled/triton").symlink_to(_get_site_packages("triton") / "triton")
    [site] = directory.glob("venv/lib/*/site-packages")
    (site / "preinstalled.pth").write_text(f"{directory / 'preinstalled'}\n{_get_site_packages('torch')}\n")
    return VirtualEnvironment(directory)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return copy_checkout(tmp_path_factory.mktemp("checkout"))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory: pytest.TempPathFactory, checkout: Path) -> Path:
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-I", "-B", "-m", "pip", "wheel", "--no-deps", "-w", directory, checkout], check=True
    )
    [wheel] = directory.iterdir()
    return wheel


@pytest.fixture(scope="module", params=[("wheel", "triton"), ("git", "pytorch_triton_rocm")], ids="-".join)
def environment(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory, checkout: Path
) -> VirtualEnvironment:
    source, triton_name = request.param
    environment = _create_environment(tmp_path_factory.mktemp(source), triton_name)
    requirement = request.getfixturevalue("wheel") if source == "wheel" else f"git+{checkout.as_uri()}"
    environment.run_command("pip", "install", "--report=installed.json", requirement, "pytest")
    (environment.directory / "faulty.py").write_text((checkout / "examples/faulty.py").read_text())
    return environment


def test_wheel_contains_exactly_the_shipped_files(checkout: Path, wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        archived = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert archived == {
        f"tritonkit/{name}" for name in list_source_files(checkout) if _SHIPPED_PATH_PATTERN.match(name)
    }


def test_torch_and_triton_are_not_reinstalled(environment: VirtualEnvironment) -> None:
    installed = {
        entry["metadata"]["name"]: entry["metadata"] for entry in environment.read_json("installed.json")["install"]
    }
    required = installed.pop("tritonkit")["requires_dist"]
    assert [name for name in (*installed, *required) if re.search("torch|triton", name)] == []
    files = environment.run_command(
        "python", "-c", "import triton, tritonkit; print(triton.__file__, tritonkit.__file__)"
    ).split()
    assert [Path(file).relative_to(environment.directory).parts[0] for file in files] == ["preinstalled", "venv"]


@pytest.mark.parametrize("script", ["faulty.py", "parent.py"])
def test_check(environment: VirtualEnvironment, script: str) -> None:
    (environment.directory / "parent.py").write_text(
        "import subprocess, sys\nsubprocess.run([sys.executable, 'faulty.py'])\n"
    )
    environment.run_command("tritonkit", "check", "--report=report.json", script, status=_ERRORS_FOUND_STATUS)
    report = environment.read_json("report.json")
    errors = {finding["kind"] for finding in report["findings"] if finding["severity"] == "error"}
    assert errors == {"global-race", "out-of-bounds"}
    assert (report["launches"], report["unchecked"]) == (1, [])


def test_pytest_finds_the_plugin(environment: VirtualEnvironment) -> None:
    (environment.directory / "test_kernel.py").write_text(
        "import runpy\ndef test_sums():\n    runpy.run_path('faulty.py')\n"
    )
    output = environment.run_command(
        "pytest", "--tritonkit-check", "test_kernel.py", status=pytest.ExitCode.TESTS_FAILED
    )
    assert "error: out-of-bounds in column_sums" in output


def test_isa(environment: VirtualEnvironment) -> None:
    assert "column_sums" in environment.run_command(
        "tritonkit", "isa", "--target=gfx942", "--compile-only", "faulty.py"
    )


def test_every_public_name_imports(environment: VirtualEnvironment) -> None:
    assert (
        environment.run_command("python", "-c", "from tritonkit import *; print(callable(matmul))").split()[-1]
        == "True"
    )


@pytest.mark.parametrize("command", [("python", "-c", "import tritonkit"), ("tritonkit", "--help")], ids=" ".join)
def test_startup_time(environment: VirtualEnvironment, command: tuple[str, ...]) -> None:
    seconds = min(timeit.repeat(lambda: environment.run_command(*command), number=1, repeat=10))
    print(f"{seconds:.3f} s")
    assert seconds < _MAX_STARTUP_SECONDS
