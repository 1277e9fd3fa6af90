"""Runs a kernel library's unedited tests under `pytest --tritonkit-check`, and counts their outcomes.

    library_tests --checkout=DIRECTORY --results=FILE [-- PYTEST_ARGUMENTS]

A run that is interrupted resumes from FILE. The library and its tests' dependencies must be importable.
"""

import collections
import contextlib
import subprocess
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from tritonkit.tools.bench import library_tests_plugin
from tritonkit.tools.bench.library_tests_plugin import Outcome, Result, read_results
from tritonkit.tools.bench.measure import PerformanceTargets, print_table

_CHECKOUT = flags.DEFINE_string("checkout", None, "The library's repository.", required=True)
_RESULTS = flags.DEFINE_string("results", None, "The log of results, in JSON Lines.", required=True)
_PARAMETER_SETS = flags.DEFINE_integer("parameter_sets", 3, "Parameter sets to run of each function.", lower_bound=1)
_TIMEOUT = flags.DEFINE_float("timeout", 120, "The limit for one test, in CPU seconds; 0 for none.", lower_bound=0)
_RETRY = flags.DEFINE_multi_enum("retry", [], list(Outcome), "Run the tests with this logged outcome again.")
_MIN_PASSED_PERCENT = 95


def _run_pytest(results_path: Path, arguments: Sequence[str]) -> None:
    """Run the pending tests, and restart pytest whenever a signal kills it during a test."""
    command = [
        *(sys.executable, "-m", "pytest", "-p", library_tests_plugin.__name__, "-p", "no:cacheprovider"),
        *("--tritonkit-check", "--tritonkit-one-candidate", "--continue-on-collection-errors", "--tb=short", "-q"),
        f"--results-path={results_path}",
        f"--parameter-sets={_PARAMETER_SETS.value}",
        f"--cpu-timeout={_TIMEOUT.value}",
        *arguments,
    ]
    retry_flags = [f"--retry={outcome}" for outcome in _RETRY.value]
    while True:
        previous_results = read_results(results_path)
        process = subprocess.Popen([*command, *retry_flags], cwd=_CHECKOUT.value)
        try:
            status = process.wait()
        finally:  # After Ctrl-C, pytest must still log that its current test was not finished.
            process.wait()
        if status >= 0 or read_results(results_path) == previous_results:
            return
        retry_flags = []


def _print_causes(results: Sequence[Result]) -> None:
    for result in results:
        if result.outcome not in (Outcome.PASSED, Outcome.SKIPPED, Outcome.NOT_REACHED):
            print(f"{result.outcome}: {result.node_id}\n  {textwrap.shorten(result.cause, 200)}")
    skip_counts = collections.Counter(result.cause for result in results if result.outcome == Outcome.SKIPPED)
    for cause, count in skip_counts.most_common():
        print(f"{count} x {textwrap.shorten(cause, 200)}")


def main(argv: Sequence[str]) -> int:
    results_path, targets = Path(_RESULTS.value).absolute(), PerformanceTargets()
    if not Path(_CHECKOUT.value).is_dir():
        raise app.UsageError(f"--checkout must be a directory, got {_CHECKOUT.value!r}")
    with contextlib.suppress(KeyboardInterrupt):
        _run_pytest(results_path, argv[1:])
    results = list(read_results(results_path).values())
    _print_causes(results)
    counts = collections.Counter(result.outcome for result in results)
    launch_count = sum(result.launch_count for result in results)
    print_table([{str(outcome): counts[outcome] for outcome in Outcome} | {"launches": launch_count}])
    run_count = len(results) - counts[Outcome.SKIPPED] - counts[Outcome.NOT_REACHED]
    targets.check_at_least("passed, in %", 100 * counts[Outcome.PASSED] / max(run_count, 1), _MIN_PASSED_PERCENT)
    targets.check_at_most("the count of tests not reached", counts[Outcome.NOT_REACHED], 0)
    return targets.report_results()


if __name__ == "__main__":
    app.run(main)
