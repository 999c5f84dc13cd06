"""Runs the GPU tests side by side, and then the benchmark. Exits 77 if there is no GPU."""

import argparse
import getpass
import os
import shlex
import signal
import sys
import tempfile
import warnings
from pathlib import Path

SKIPPED = 77
# Tests that have not started by then wait until the benchmark has had its first round.
FIRST_TESTS_SECONDS = 100


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", choices=["tests", "benchmark", "profile"], help="profile lists kernels by time")
    add("--out", type=Path, metavar="DIR", help="append every result to DIR/results.txt")
    add("-k", metavar="TEXT", action="append", help="only tests whose names hold this; repeatable")
    add("--works", nargs="+", metavar="NAME", help="of mlp, gpt, gpt2 and llama")
    add("--contenders", nargs="+", metavar="NAME", help="as the benchmark's table names them")
    add("--flags", type=shlex.split, default=[], metavar="TEXT", help="more for dshost when timed")
    add("--repeats", type=int, default=3, help="rounds of the benchmark")
    cores = len(os.sched_getaffinity(0))
    add("--workers", type=int, default=max(2, cores * 3 // 4), help="tests at a time")
    add("--time-limit", type=float, default=150, metavar="SECONDS", help="of a test or a timed run")
    add("--peak-tflops", type=float, help="the GPU's dense bf16 rate, for the MFU")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries out the scripts")
    options = parser.parse_args()

    # The other modules read this when they are imported.
    os.environ["DSHOST_TEST_DEVICE"] = options.device
    from works import WORKS

    contenders = {name for work in WORKS.values() for name in work.contenders}
    for names, known in ((options.works, WORKS), (options.contenders, contenders)):
        if unknown := set(names or ()) - set(known):
            parser.error(f"{min(unknown)} is none of {', '.join(sorted(known))}")
    if min(options.repeats, options.workers) < 1:
        parser.error("--repeats and --workers must be at least 1")
    options.works = list(dict.fromkeys(options.works or WORKS))
    return options


def use_scratch_folder(folder):
    """Temporary files go there, so that a test that is ended leaves none behind."""
    # Compiled kernels stay where torch would put them, for the next run.
    cache = Path(tempfile.gettempdir()) / f"torchinductor_{getpass.getuser()}"
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache))
    os.environ["TMPDIR"] = tempfile.tempdir = folder


def run(options, folder, children, report):
    import suite
    from benchmark import Benchmark

    suite.offer_the_dshost_package()
    benchmark = None
    if options.only != "tests":
        benchmark = Benchmark(options, folder, children, report)
        if not benchmark.entries:
            report.fail("the benchmark", "None of these contenders trains any of these works.")

    tests = []
    if options.only in (None, "tests"):
        tests = suite.find(options.k or [""], children)
        if not tests:
            report.fail("the tests", "No name holds that text.")
        within = FIRST_TESTS_SECONDS if benchmark else float("inf")
        tests = suite.run(tests, options, children, report, within)
    if not benchmark:
        return

    benchmark.wait_until_warm()
    if options.only == "profile":
        benchmark.profile()
        if "gpt2" in options.works:
            suite.time_attention(options.time_limit, children, report)
        return
    benchmark.run_round()
    benchmark.summarize(1)
    suite.run(tests, options, children, report)
    if options.repeats > 1:
        for _ in range(1, options.repeats):
            benchmark.run_round()
        benchmark.summarize(options.repeats)


def main():
    sys.dont_write_bytecode = True
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")
    options = parse_options()
    import torch
    from children import Children
    from report import Report

    if options.device == "cuda" and not torch.cuda.is_available():
        print("skipped: there is no GPU")
        return SKIPPED
    torch.set_num_threads(1)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    report = Report(options.out)
    device = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    report.write(f"{device}, torch {torch.__version__}: {shlex.join(['run.py', *sys.argv[1:]])}")
    scratch = tempfile.TemporaryDirectory(prefix="dshost-gpu-", ignore_cleanup_errors=True)
    with scratch as folder, Children() as children:
        use_scratch_folder(folder)
        run(options, Path(folder), children, report)
    report.note(f"failed: {', '.join(report.failures)}" if report.failures else "nothing failed")
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
