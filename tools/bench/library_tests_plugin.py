"""The pytest plugin of `library_tests.py`: selects small parameter sets, and logs each test's result."""

import collections
import dataclasses
import enum
import gc
import json
import math
import random
import signal
import sys
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

_TIMEOUT_MESSAGE = "the test exceeded its CPU time limit"


class Outcome(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    REPORTED = "reported"  # The check found an error, whether or not the test's assertions hold.
    UNCHECKED = "unchecked"
    TIMED_OUT = "timed out"
    CRASHED = "crashed"
    SKIPPED = "skipped"
    NOT_REACHED = "not reached"


@dataclasses.dataclass
class Result:
    node_id: str
    outcome: str
    cause: str = ""
    launch_count: int = 0
    cpu_seconds: float = 0


def read_results(path: Path) -> dict[str, Result]:
    """Return the last result that the log at `path` has for each node id.

    A file's collection error is dropped once a later run has collected tests from it.
    """
    results: dict[str, Result] = {}
    for line in path.read_text().splitlines() if path.exists() else []:
        result = Result(**json.loads(line))
        results.pop(result.node_id.partition("::")[0], None)
        results[result.node_id] = result
    return results


def _list_integers(value: Any) -> list[int]:
    if isinstance(value, range):
        return [max(len(value), 1), *_list_integers(value.stop)]
    if isinstance(value, (tuple, list)):
        return [integer for element in value for integer in _list_integers(element)]
    return [value] if type(value) is int and value > 0 else []


def _estimate_size(item: pytest.Item) -> int:
    """Return the product of the positive integers among the parameters of `item`."""
    return math.prod(_list_integers(list(item.callspec.params.values()))) if hasattr(item, "callspec") else 1


def select_items(items: Sequence[pytest.Item], parameter_set_count: int) -> list[pytest.Item]:
    """Return the `parameter_set_count` smallest parameter sets of each function, in the order in which to run them.

    Every function runs once before any runs twice. Functions are shuffled, each seeded by its node id, so the tests
    that an interrupted run has reached are a random sample.
    """
    set_counts: collections.Counter[str] = collections.Counter()
    sort_keys = {}
    for item in sorted(items, key=_estimate_size):
        function_id = item.nodeid.partition("[")[0]
        if (set_index := set_counts[function_id]) < parameter_set_count:
            sort_keys[item] = set_index, random.Random(function_id).random()
            set_counts[function_id] += 1
    return sorted(sort_keys, key=sort_keys.__getitem__)


def _get_cause(report: pytest.TestReport | pytest.CollectReport) -> str:
    if isinstance(report.longrepr, tuple):  # A skip: path, line and reason.
        return report.longrepr[2]
    if crash := getattr(report.longrepr, "reprcrash", None):
        return f"{crash.message} ({Path(crash.path).name}:{crash.lineno})"
    return report.longreprtext


def _raise_timeout(*_: Any) -> None:
    pytest.fail(_TIMEOUT_MESSAGE)


class _ResultLogger:
    def __init__(self, options: Any) -> None:
        self._options = options
        self._result = Result("", Outcome.NOT_REACHED)

    def _append_results(self, *results: Result) -> None:
        with self._options.results_path.open("a") as log:
            log.writelines(json.dumps(dataclasses.asdict(result)) + "\n" for result in results)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._append_results(Result(report.nodeid, report.outcome, _get_cause(report).splitlines()[-1]))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        selected = select_items(items, self._options.parameter_sets)
        results = read_results(self._options.results_path)
        self._append_results(
            *(Result(item.nodeid, Outcome.NOT_REACHED) for item in selected if item.nodeid not in results)
        )
        pending_outcomes = {Outcome.NOT_REACHED, *self._options.retry}
        finished = {node_id for node_id, result in results.items() if result.outcome not in pending_outcomes}
        items[:] = [item for item in selected if item.nodeid not in finished]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Log the test as crashed before it starts, so that a resumed run continues after it."""
        self._append_results(Result(item.nodeid, Outcome.CRASHED))
        if self._result.outcome not in (
            Outcome.PASSED,
            Outcome.SKIPPED,
        ):  # The previous test's traceback keeps its tensors alive.
            for name in ("last_exc", "last_value", "last_traceback"):
                vars(sys).pop(name, None)
            gc.collect()
        self._result, start = Result(item.nodeid, Outcome.PASSED), time.process_time()
        try:
            return (yield)
        except KeyboardInterrupt:
            self._result = Result(item.nodeid, Outcome.NOT_REACHED)
            raise
        finally:
            self._result.cpu_seconds = round(time.process_time() - start, 2)
            self._append_results(self._result)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        signal.signal(signal.SIGPROF, _raise_timeout)
        signal.setitimer(signal.ITIMER_PROF, self._options.cpu_timeout)
        try:
            return (yield)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        result, check_report = self._result, json.loads(getattr(report, "tritonkit", "{}"))
        result.launch_count += check_report.get("launches", 0)
        if result.outcome != Outcome.PASSED:
            return
        if errors := [finding for finding in check_report.get("findings", ()) if finding["severity"] == "error"]:
            result.outcome, result.cause = Outcome.REPORTED, "{kind} in {kernel}: {message}".format_map(errors[0])
        elif not report.passed:
            result.cause = _get_cause(report)
            result.outcome = Outcome.TIMED_OUT if _TIMEOUT_MESSAGE in result.cause else report.outcome
        elif check_report.get("unchecked"):
            result.outcome, result.cause = Outcome.UNCHECKED, json.dumps(check_report["unchecked"])


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--results-path", type=Path)
    parser.addoption("--parameter-sets", type=int)
    parser.addoption("--cpu-timeout", type=float)
    parser.addoption("--retry", action="append", default=[])


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_ResultLogger(config.option))
