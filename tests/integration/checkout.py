"""Copies of the working tree, for integration tests that must not depend on its path or its build outputs."""

import os
import shutil
import subprocess
from pathlib import Path


def list_source_files(tree: Path) -> list[str]:
    """Return the relative paths of the files in `tree` that git does not ignore, tracked or not."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=tree, text=True).split("\0")
    return [name for name in names if (tree / name).is_file()]


def copy_checkout(destination: Path) -> Path:
    """Create a git repository in `destination` whose only commit is the workspace of `bazel run`."""
    tree = Path(os.environ["BUILD_WORKSPACE_DIRECTORY"])
    for name in list_source_files(tree):
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tree / name, destination / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message=Copy the working tree"]):
        subprocess.run([*git, *arguments], cwd=destination, check=True)
    return destination
