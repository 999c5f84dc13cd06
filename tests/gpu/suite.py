"""Finds the tests and runs each in a process of its own. As a script, runs one of them."""

import faulthandler
import importlib
import os
import re
import sys
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from launch import HERE, PACKAGES, PREFIX, PYTHON, environment, environment_for_python

SKIPPED = 77
PROGRAMS = "cuda_kernels_test", "cuda_attention_test"


@dataclass
class Test:
    name: str
    words: list
    matters_most: bool = True
    time_limit: float | None = None
    env: dict | None = None


def google_tests(program, children):
    """A test for each suite of a GoogleTest program."""
    path = PREFIX / "tests/bin" / program
    status, listing = children.run([path, "--gtest_list_tests"], 60, environment())
    if status != 0:
        yield Test(program, [path], env=environment())
        return
    for suite in re.findall(r"^(\S+)\.(?:\s|$)", listing, re.MULTILINE):
        if not suite.startswith("DISABLED_"):
            yield Test(f"{program}.{suite}", [path, f"--gtest_filter={suite}.*"], env=environment())


def cases_in(suite):
    for member in suite:
        yield from cases_in(member) if isinstance(member, unittest.TestSuite) else [member]


def python_tests(module_name):
    def mark(case, name):
        method = getattr(case, case.id().rpartition(".")[2])
        return getattr(method, name, getattr(case, name, None))

    script, variables = [*PYTHON, HERE / "suite.py"], environment_for_python()
    try:
        module = importlib.import_module(module_name)
    except Exception:
        # It fails again there, as one test, and the other modules still run.
        yield Test(module_name, [*script, module_name])
        return
    for case in cases_in(unittest.defaultTestLoader.loadTestsFromModule(module)):
        marks = bool(mark(case, "matters_most")), mark(case, "time_limit")
        yield Test(case.id(), [*script, case.id()], *marks, env=variables)


def offer_the_dshost_package():
    """To the test modules, and to any Python that they start."""
    sys.path.insert(0, str(PACKAGES))
    folders = [str(PACKAGES), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = ":".join(folders)


def find(texts, children):
    """The tests whose names hold any of the texts, with those that matter most first."""
    found = [test for program in PROGRAMS for test in google_tests(program, children)]
    found += [test for path in sorted(HERE.glob("test_*.py")) for test in python_tests(path.stem)]
    chosen = {test.name: test for test in found if any(text in test.name for text in texts)}
    return sorted(chosen.values(), key=lambda test: not test.matters_most)


def run_one(test, time_limit, children, report):
    start, time_limit = time.monotonic(), test.time_limit or time_limit
    status, output = children.run(test.words, time_limit, test.env)
    took = f"({time.monotonic() - start:.0f} s)"
    if status is None:
        report.fail(test.name, f"{output}\nIt was ended after {time_limit:g} s.")
    elif status == SKIPPED or (status == 0 and "[  PASSED  ] 0 tests" in output):
        report.note(f"skipped {test.name}")
    elif status == 0:
        report.note(f"ok {test.name} {took}")
    else:
        report.fail(test.name, f"{output}\nIts exit status was {status} {took}.")


def run(tests, options, children, report, start_within=float("inf")):
    """Returns the tests whose turn did not come within so many seconds."""
    deadline = time.monotonic() + start_within

    def is_put_off(test):
        if time.monotonic() > deadline:
            return True
        run_one(test, options.time_limit, children, report)
        return False

    pool = ThreadPoolExecutor(options.workers)
    try:
        put_off = list(pool.map(is_put_off, tests))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return [test for test, late in zip(tests, put_off, strict=True) if late]


def time_attention(time_limit, children, report):
    words = [PREFIX / "tests/bin/cuda_attention_test", "--gtest_also_run_disabled_tests"]
    words += ["--gtest_filter=AttentionTimes.*"]
    status, output = children.run(words, time_limit, environment())
    report.write("\n".join(["", *(line for line in output.splitlines() if " us " in line)]))
    if status != 0:
        report.fail("the times of attention", output)


def main(name):
    import torch

    faulthandler.enable()
    torch.set_num_threads(1)
    result = unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromName(name))
    if not result.wasSuccessful():
        return 1
    # A skipped subtest is listed under a longer name.
    return SKIPPED if any(case.id() == name for case, _ in result.skipped) else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
