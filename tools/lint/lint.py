"""Runs ruff on all code, mypy on the source and buildifier on the Bazel files. `--fix` rewrites what they can."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

# Not ".", which can hold a virtual environment.
_BAZEL_PATHS = ["BUILD.bazel", "WORKSPACE", "compiler", "examples", "kernels", "tests", "third_party", "tools"]


def main(fix: bool) -> int:
    workspace, runfiles = Path(os.environ["BUILD_WORKSPACE_DIRECTORY"]), Path(os.environ["RUNFILES_DIR"])
    ruff, buildifier = runfiles / "linters/root/bin/ruff", runfiles / "buildifier/root/bin/buildifier"
    packages = [argument for name in ("compiler", "kernels", "tools") for argument in ("-p", f"tritonkit.{name}")]
    commands: list[list[str | Path]] = [
        [ruff, "check", *["--fix"] * fix],
        [ruff, "format", *["--check"] * (not fix)],
        [buildifier, "-r", *(["--lint=fix"] if fix else ["--lint=warn", "--mode=check"]), *_BAZEL_PATHS],
        [sys.executable, "-m", "mypy", "-m", "tritonkit", "-m", "tritonkit.__main__", *packages],
    ]
    with tempfile.TemporaryDirectory() as parent:  # mypy takes a package's name from its directory.
        Path(parent, "tritonkit").symlink_to(workspace)
        environment = os.environ | {"MYPYPATH": parent}
        return max(subprocess.run(command, cwd=workspace, env=environment).returncode for command in commands)


if __name__ == "__main__":
    sys.exit(main("--fix" in sys.argv[1:]))
