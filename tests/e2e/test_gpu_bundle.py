"""The GPU tests' bundle, after it has been moved, with a Python that has only the torch wheel."""

import re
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


def run(bundle, *arguments):
    return subprocess.run(
        [sys.executable, "-S", bundle / "run.py", *arguments],
        env=environment(PYTHONPATH=str(bundle.parent / "packages")),
        cwd=bundle.parent,
        capture_output=True,
        text=True,
    )


def test_it_is_small_and_takes_only_glibc_from_the_machine(bundle):
    assert sum(path.stat().st_size for path in bundle.rglob("*")) < 50e6
    path = f"{bundle.parent}/packages/torch/lib:{bundle}/lib/carried"
    files = [bundle / "bin/dshost", *bundle.rglob("*.so")]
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


@pytest.mark.slow
def test_its_tests_and_benchmark_run_with_the_cpu_as_the_device(bundle):
    result = run(bundle, "--device=cpu", "--repeats=1")
    assert result.returncode == 0, result.stderr
    assert "| mlp | Lightning | skipped: it is not installed" in result.stdout
    assert re.search(r"GPT-2 small, bf16 \| torch.compile \| \d.*%", result.stdout)
