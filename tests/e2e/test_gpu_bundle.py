"""The GPU tests' bundle, after it has been moved, with a Python that has only the torch wheel."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from harness import BUILD, PLUGINS, ROOT, environment

pytestmark = pytest.mark.skipif(not (PLUGINS / "cuda.so").exists(), reason="LibTorch has no CUDA")

WHEEL = "torch torchgen functorch nvidia cuda triton filelock fsspec jinja2 markupsafe mpmath"
WHEEL += " networkx setuptools sympy typing_extensions.py"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    subprocess.run([sys.executable, ROOT / "tests/gpu/bundle", BUILD, folder / "made"], check=True)
    (folder / "packages").mkdir()
    for name in WHEEL.split():
        (folder / "packages" / name).symlink_to(Path(sysconfig.get_path("purelib")) / name)
    return (folder / "made").rename(folder / "moved é")


PROBES = """
import subprocess, time, unittest
from launch import PYTHON, fit_on_two_nodes, matters_most, time_limit
from test_device import Case

class Probe(unittest.TestCase):
    def test_fails(self):
        self.fail("on purpose")

    @time_limit(1)
    def test_hangs(self):
        time.sleep(600)

    @unittest.skip("on purpose")
    def test_skips(self):
        pass

    @matters_most
    def test_the_package_is_in_reach(self):
        subprocess.run([*PYTHON, "-c", "import dshost"], check=True)

class Nodes(Case):
    def test_two(self):
        nodes = fit_on_two_nodes(self.folder / "nodes", *self.gpt)
        self.assertEqual(nodes.outcome(), self.fit("one", *self.gpt, "--devices=2").outcome())
"""


@pytest.fixture(scope="module")
def probed(bundle):
    """A copy with more tests, of which some fail."""
    copy = shutil.copytree(bundle, bundle.with_name("probed"))
    (copy / "test_probes.py").write_text(PROBES)
    (copy / "test_probes_broken.py").write_text("import no_such_module")
    return copy


def run(bundle, *arguments):
    return subprocess.run(
        [sys.executable, "-S", bundle / "run.py", *arguments],
        env=environment(PYTHONPATH=str(bundle.parent / "packages")),
        cwd=bundle.parent,
        capture_output=True,
        text=True,
    )


def test_it_is_small_and_takes_only_glibc_from_the_machine(bundle):
    assert sum(path.stat().st_size for path in bundle.rglob("*")) < 60 << 20
    wheel = f"{bundle.parent}/packages/torch/lib:{bundle.parent}/packages/nvidia/cu13/lib"
    path = f"{wheel}:{bundle}/lib/carried:{bundle}/lib/carried/c++"
    assert not list(bundle.rglob("libcudart*"))
    files = [bundle / "bin/dshost", *bundle.glob("tests/bin/*"), *bundle.rglob("*.so")]
    listing = subprocess.check_output(["ldd", *files], env=environment(LD_LIBRARY_PATH=path))
    found = re.findall(r"(\S+) => (.*)", listing.decode())
    outside = {name for name, place in found if not place.startswith(str(bundle.parent))}
    assert {name.split(".")[0] for name in outside} <= {
        *("libc", "libm", "libdl", "librt", "libpthread", "libutil"),
        "libcuda",  # the driver
    }


def test_without_a_gpu_it_says_so(bundle):
    result = run(bundle)
    assert (result.returncode, result.stdout) == (77, "skipped: there is no GPU\n")


def test_it_never_replaces_other_files(tmp_path):
    (tmp_path / "mine").write_text("")
    words = [sys.executable, ROOT / "tests/gpu/bundle", BUILD, tmp_path]
    assert "name a new folder" in subprocess.run(words, capture_output=True, text=True).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_a_failure_or_a_hang_costs_one_test_and_each_result_is_kept(probed, tmp_path):
    picked = ["-k", "probes.Probe.", "-k", "probes_broken"]
    result = run(probed, "--device=cpu", "--only=tests", "--workers=1", "--out", tmp_path, *picked)
    assert result.returncode == 1, result.stderr
    assert (tmp_path / "results.txt").read_text() == result.stdout
    assert re.findall(r" s\] (ok|FAILED|skipped) \S*?(\w+)\s", result.stdout) == [
        ("ok", "test_the_package_is_in_reach"),
        ("FAILED", "test_probes_broken"),
        ("FAILED", "test_fails"),
        ("FAILED", "test_hangs"),
        ("skipped", "test_skips"),
    ]
    for cause in ("on purpose", "It was ended after 1 s", "no_such_module"):
        assert cause in result.stdout


def test_two_nodes_on_loopback_train_as_two_ranks(probed):
    result = run(probed, "--device=cpu", "--only=tests", "-k", "probes.Nodes")
    assert "ok test_probes.Nodes.test_two" in result.stdout, result.stdout


@pytest.mark.slow
def test_its_python_models_train_where_lightning_is_installed(bundle):
    words = [sys.executable, bundle / "run.py", "--device=cpu", "--only=tests", "-k", "test_python"]
    words += ["-k", "Zoo.test_tied_weights"]
    result = subprocess.run(words, env=environment(), capture_output=True, text=True)
    assert result.stdout.count("] ok ") == 5, result.stdout


def test_a_choice_of_no_test_fails(bundle):
    result = run(bundle, "--device=cpu", "--only=tests", "-k", "no such test")
    assert (result.returncode, "No name holds that text" in result.stdout) == (1, True)


def test_a_contender_that_learns_otherwise_fails(bundle):
    picked = ["--only=benchmark", "--works=gpt", "--contenders", "dshost", "eager", "--repeats=1"]
    result = run(bundle, "--device=cpu", *picked, "--flags=--optim.lr=0.03")
    assert result.returncode == 1
    assert "FAILED gpt by eager\nIts loss is" in result.stdout


def test_the_llama_benchmark_judges_the_ratio_and_the_mfu(bundle):
    picked = ["--only=benchmark", "--works=llama", "--contenders", "dshost", "torch.compile"]
    result = run(bundle, "--device=cpu", *picked, "--repeats=1", "--peak-tflops=1")
    assert result.returncode == 0, result.stdout + result.stderr
    ours, theirs = (row.split(" | ") for row in re.findall(r"\| Llama 1B.*", result.stdout))
    assert float(ours[4]) == pytest.approx(16 * float(ours[2]), abs=2)
    assert ours[6] == "50% MFU, missed"
    ratio = float(ours[2]) / float(theirs[2])
    assert float(theirs[5]) == pytest.approx(ratio, rel=0.02, abs=0.01)
    assert theirs[6] == f"1.25, {'met' if ratio >= 1.25 else 'missed'}"


def test_its_llama_is_replayed_under_muon(bundle):
    result = run(bundle, "--device=cpu", "--only=tests", "-k", "ResumedAndReplayed.test_muon")
    assert "ok test_llama.ResumedAndReplayed.test_muon" in result.stdout, result.stdout


def test_a_profile_counts_the_calls_of_a_step(bundle):
    result = run(bundle, "--device=cpu", "--only=profile", "--works=mlp", "--out", bundle.parent)
    assert result.returncode == 0, result.stdout
    table = (bundle.parent / "results.txt").read_text()
    assert re.search(r"mlp by dshost: [\d.]+ us of kernels in a step of [\d.]+ us", table)
    assert " 2.00  aten::relu" in table


@pytest.mark.slow
def test_its_tests_and_benchmark_run_with_the_cpu_as_the_device(bundle):
    result = run(bundle, "--device=cpu", "--repeats=2", "--time-limit=900")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "ok cuda_attention_test.Determinism " in result.stdout
    assert "| mlp | Lightning | skipped: it is not installed" in result.stdout
    assert re.search(r"GPT-2 small, bf16 \| torch.compile \| \d.* 1.15, m.*%", result.stdout)
    assert re.search(r"Llama 1B, bf16 \| dshost \| \d.* MFU, needs --peak-tflops", result.stdout)
