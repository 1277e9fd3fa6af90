"""Runs pytest as Bazel expects a test to run: with its result file, and honouring --test_filter."""

import os
import sys

import pytest

if __name__ == "__main__":
    arguments = ["-p", "no:cacheprovider", "-k", os.environ.get("TESTBRIDGE_TEST_ONLY", ""), *sys.argv[1:]]
    if results := os.environ.get("XML_OUTPUT_FILE"):
        arguments.append(f"--junitxml={results}")
    sys.exit(pytest.main(arguments))
