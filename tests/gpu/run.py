"""Runs the GPU tests and then the benchmark. Exits 77 if there is no GPU."""

import argparse
import os
import sys
import unittest
import warnings

SKIPPED = 77


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["tests", "benchmark"])
    parser.add_argument("-k", metavar="TEXT", help="only the tests whose names contain this")
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu tries out the tests themselves",
    )
    parser.add_argument("--repeats", type=int, default=3, help="of each benchmark")
    parser.add_argument("--peak-tflops", type=float, help="the GPU's dense bf16 rate, for the MFU")
    options = parser.parse_args()

    # The modules below read this when they are imported.
    os.environ["DSHOST_TEST_DEVICE"] = options.device
    sys.dont_write_bytecode = True
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")
    import benchmark
    import test_device
    import torch

    if options.device == "cuda" and not torch.cuda.is_available():
        print("skipped: there is no GPU")
        return SKIPPED
    torch.set_num_threads(1)

    passed = True
    if options.only != "benchmark":
        loader = unittest.TestLoader()
        loader.testNamePatterns = [f"*{options.k or ''}*"]
        result = unittest.TextTestRunner(verbosity=2).run(loader.loadTestsFromModule(test_device))
        passed = result.wasSuccessful() and result.testsRun > 0
    if options.only != "tests":
        benchmark.main(options.repeats, options.peak_tflops, trial=options.device == "cpu")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
