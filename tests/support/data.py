"""Finds the files that tests read, under Bazel or in a plain checkout."""

import os
from pathlib import Path

ROOT = Path(__file__).absolute().parents[2]


def get_data_path(relative):
    if "TEST_SRCDIR" not in os.environ:
        return ROOT / relative
    from runfiles import Runfiles

    return Path(Runfiles.Create().Rlocation(f"tritonkit/{relative}", source_repo=""))
