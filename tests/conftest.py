"""Makes the checkout importable as `tritonkit` from any path, and loads the shared fixtures."""

import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import pytest

if not importlib.util.find_spec("tritonkit"):
    _import_root = tempfile.TemporaryDirectory()
    Path(_import_root.name, "tritonkit").symlink_to(Path(__file__).absolute().parent.parent)
    sys.path.insert(0, _import_root.name)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_import_root.name, os.environ.get("PYTHONPATH")]))

pytest.register_assert_rewrite("tritonkit.tests")

from tritonkit.tests.support.fixtures import *  # noqa: E402, F403
