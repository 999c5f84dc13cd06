"""The wheel with the whole runtime: packed from this build, and compiled by pip from a git URL."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

import rhel9
from clean_root import CleanRoot
from harness import BUILD, DSHOST, ROOT, TEST_PLUGINS, Run, dshost
from processes import finish, launched, logged_step, run_until

LIBTORCH = (BUILD / "etc/dshost/libtorch").resolve()
PACKAGES = Path(sysconfig.get_path("platlib"))
pytestmark = pytest.mark.skipif(LIBTORCH.parent != PACKAGES, reason="LibTorch is not this torch")

MODULE = """
import lightning, torch

class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, x):
        return self.net(x).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(64, 4), batch_size=8)

if __name__ == "__main__":
    from dshost import Trainer

    trainer = Trainer(max_steps=3, options=["--cpu.matmul=onednn"])
    trainer.fit(Line())
    print("trained for", trainer.global_step)
"""
TRAIN = "line.py:Line --max-steps 3 --run-dir run"


def run(*line, **options):
    result = subprocess.run(line, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    folder.chmod(0o755)
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    run(*build, cwd=ROOT, env=os.environ | {"DSHOST_WHEEL_FROM": str(BUILD)})
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """An environment that is never activated. It borrows torch and Lightning from this one."""
    folder = tmp_path_factory.mktemp("env")
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "torch").symlink_to(LIBTORCH)
    (packages / "borrowed.pth").write_text(str(PACKAGES))
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    run(*pip, "install", "--no-index", "--no-compile", f"{wheel}[lightning]", env={})
    return folder


def test_it_asks_for_its_release_of_torch_and_carries_the_rest_with_licences(wheel):
    archive = zipfile.ZipFile(wheel)
    _, version, *_, release, _, _ = re.findall(r"[\w.]+", dshost("--version").stdout)
    metadata = archive.read(f"dshost-{version}.dist-info/METADATA").decode()
    assert f"Requires-Dist: torch=={release}\n" in metadata
    names = {name.removeprefix("dshost/_runtime/") for name in archive.namelist()}
    assert {"lib/dshost/carried/libzip.so.4", "share/doc/dshost/carried/libzip4.copyright"} <= names
    assert not [name for name in names if re.search("libcrypto|libtorch_cpu|python/dshost/", name)]


def test_it_needs_no_library_or_symbol_version_that_rhel9_lacks(installed):
    (runtime,) = installed.glob("lib/*/site-packages/dshost")
    assert rhel9.faults_of(runtime) == set()


def test_one_command_trains_a_lightning_module(installed, tmp_path):
    (tmp_path / "line.py").write_text(MODULE)
    run(installed / "bin/dshost", *TRAIN.split(), cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert Run(tmp_path / "run").summary["step"] == 3


def test_a_cxx_model_stops_at_a_signal_and_the_printed_command_resumes_it(
    installed, tmp_path, monkeypatch
):
    monkeypatch.setattr("harness.DSHOST", installed / "bin/dshost")
    folder = tmp_path / "run"
    job = [TEST_PLUGINS / "toy.so", "--plugin", "ckpt", "--log-every", 1, "--max-steps", 10**9]
    with launched("--run-dir", folder, *job) as launcher:
        run_until(launcher, lambda: logged_step(folder) > 0)
        launcher.send_signal(signal.SIGTERM)
        resume = finish(launcher, 75).partition("to resume, run:\n")[2].strip()
    goal = Run(folder).summary["step"] + 2
    run("sh", "-c", f"{resume} --max-steps {goal}", env={"CUDA_VISIBLE_DEVICES": ""})
    assert Run(folder).summary["step"] == goal


def test_a_closed_pipe_ends_the_command_as_it_ends_the_program(installed):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as closed:
        for program in ("dshost", "dshost-mlflow"):
            direct, wrapped = (
                subprocess.call([folder / program, "--help"], stdout=closed)
                for folder in (DSHOST.parent, installed / "bin")
            )
            assert wrapped == direct


def test_a_new_project_finds_the_wheels_headers_and_the_environments_torch(installed, tmp_path):
    steps = run(installed / "bin/dshost", "new", "model", "mine", cwd=tmp_path)
    run("sh", "-c", re.search("cmake -B [^&]*", steps)[0], cwd=tmp_path / "mine")
    assert (
        f"={LIBTORCH}/lib/libtorch_cpu.so" in (tmp_path / "mine/build/CMakeCache.txt").read_text()
    )
    activated = f"PATH='{installed}/bin':/usr/bin cmake -B plain"
    run("sh", "-c", activated, cwd=tmp_path / "mine")
    assert f"={installed}/share/cmake/" in (tmp_path / "mine/plain/CMakeCache.txt").read_text()


# Compiling takes half an hour of one core. This looks for every header as the compiler would, and
# then takes the object file of the build under test.
REUSE_OBJECTS = """#!/bin/bash
while (($#)); do if [[ $1 == -o ]]; then out=$2; shift; else line+=("$1"); fi; shift; done
[[ ${line[0]} == *nvcc ]] || "${line[@]}" -w -E -o /dev/null || exit
[[ $out != *.gch ]] || exec touch "$out"
cp "/srv/objects/$(realpath "$out" | sed 's|.*/build-wheel/||')" "$out"
"""


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="chroot takes root")
class TestOrdinaryUserOfABareDebian:
    @pytest.fixture(scope="class")
    @classmethod
    def root(cls, tmp_path_factory):
        root = CleanRoot(tmp_path_factory.mktemp("clean") / "root", PACKAGES)
        root.apt("update")
        root.apt("install --no-install-recommends python3-venv libpython3.11")
        yield root
        root.remove()

    @pytest.fixture(autouse=True)
    def environment(self, root):
        root.as_user("rm -rf ./*; python3 -m venv env")
        (root.path / "home/user/env/lib/python3.11/site-packages/borrowed.pth").write_text("/mnt")
        (root.path / "home/user/line.py").write_text(MODULE)

    def check_that_it_trains(self, root):
        # oneDNN is opened by name, so only a run that chooses it shows that it is there.
        root.as_user(f"env/bin/dshost {TRAIN} --cpu.matmul onednn")
        assert Run(root.path / "home/user/run").summary["step"] == 3
        assert "trained for 3" in root.as_user("env/bin/python line.py")

    def test_the_wheel_needs_no_compiler(self, root, wheel):
        shutil.copy(wheel, root.path / "srv")
        root.as_user(f"env/bin/pip install --no-index '/srv/{wheel.name}[lightning]'")
        assert not root.has("/usr/bin/cc")
        self.check_that_it_trains(root)

    def test_a_git_url_needs_only_a_compiler(self, root):
        root.apt("install --no-install-recommends g++ git")
        files = run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines()
        objects = [path.relative_to(BUILD) for path in BUILD.glob("[chp]*/**/*.o")]
        for source, names, target in [(ROOT, files, "source"), (BUILD, objects, "objects")]:
            (root.path / "srv" / target).mkdir()
            run("cp", "-P", "--parents", *names, root.path / "srv" / target, cwd=source)
        (root.path / "srv/reuse").write_text(REUSE_OBJECTS)
        (root.path / "srv/reuse").chmod(0o755)
        # The certificates of this machine, which may reach PyPI through a mirror.
        shutil.copy("/etc/ssl/certs/ca-certificates.crt", root.path / "srv")
        root.as_user("""
            cp -r /srv/source . && cd source && git init -q && git add . &&
            git -c user.name=test -c user.email=test@example.org commit -qm Everything
            export CMAKE_ARGS=-DCMAKE_CXX_COMPILER_LAUNCHER=/srv/reuse
            export PIP_CERT=/srv/ca-certificates.crt
            cd && env/bin/pip install "dshost[lightning] @ git+file://localhost$HOME/source"
        """)
        self.check_that_it_trains(root)
