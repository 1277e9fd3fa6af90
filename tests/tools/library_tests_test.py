"""The selection, timeout and resumption of the benchmark that runs a library's tests."""

import subprocess
import sys

from tritonkit.tools.bench import library_tests_plugin

_TESTS = """
import os, pytest

@pytest.mark.parametrize("shape", [(8, 8), (2, 4), (3, 1)])
def test_sizes(shape):
    assert shape != (2, 4), "wrong result"

@pytest.mark.parametrize("size", [4])
def test_crash(size):
    os._exit(1)

@pytest.mark.parametrize("size", [5])
def test_endless_loop(size):
    while True:
        pass
"""


def test_smallest_parameter_sets_run_first_and_a_run_resumes_after_a_crash(tmp_path):
    (tmp_path / "test_library.py").write_text(_TESTS)
    results_path = tmp_path / "results.jsonl"

    def run_pytest():
        options = [f"--results-path={results_path}", "--parameter-sets=2", "--cpu-timeout=0.2"]
        command = [sys.executable, "-m", "pytest", "-p", library_tests_plugin.__name__, "--rootdir", tmp_path, *options]
        subprocess.run([*command, tmp_path], check=False)
        return library_tests_plugin.read_results(results_path).values()

    assert [result.outcome for result in run_pytest()] == ["crashed", "not reached", "not reached", "not reached"]
    results = run_pytest()
    assert [(result.node_id.partition("::")[2], result.outcome) for result in results] == [
        ("test_crash[4]", "crashed"),
        ("test_endless_loop[5]", "timed out"),
        ("test_sizes[shape2]", "passed"),
        ("test_sizes[shape1]", "failed"),
    ]
    assert "wrong result" in list(results)[-1].cause
