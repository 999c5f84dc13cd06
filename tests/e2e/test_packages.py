"""The packages, on a Debian 12 that has no checkout, no Python and at first no compiler, and
on the libraries of RHEL 9."""

import json
import os
import re
import shutil
import subprocess
import zipfile

import numpy as np
import pytest

import rhel9
from clean_root import CleanRoot
from harness import BUILD, ROOT, Run, dshost
from rhel9_root import Rhel9Root
from services import mock_server

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.geteuid() != 0, reason="chroot takes root")]

LIBTORCH = (BUILD / "etc/dshost/libtorch").resolve()
DATA = "/usr/share/datasets/fashion-mnist"
TRAIN = "dshost --plugin ddp --plugin ckpt fashion_mnist"
# oneDNN is opened by name, so only a run that chooses it shows that it is there.
BRIEFLY = f"{TRAIN} --max-steps 20 --threads 1 --cpu.matmul onednn"


def output(*line, **options):
    return subprocess.check_output(line, text=True, **options)


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    folder.chmod(0o755)
    subprocess.run([ROOT / "packaging/package", BUILD, folder], check=True)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="class")
def root(packages, tmp_path_factory):
    root = CleanRoot(tmp_path_factory.mktemp("clean") / "root", packages)
    yield root
    root.remove()


def train(root, command):
    """Returns the summary of the user's one run."""
    root.as_user(f"rm -rf runs; {command}")
    (summary,) = root.path.glob("home/user/runs/*/*/summary.json")
    assert (summary.parent / "logs/rank-1.log").exists()
    assert (summary.parent / "checkpoints/last/manifest.json").exists()
    return json.loads(summary.read_text())


def left_of_dshost(root):
    return set(root.as_root("find /etc /usr -iname '*dshost*' -o -path '*/dshost/*'").split())


def missing_libraries(root, prefix):
    """Of every binary, also those that no test here runs, where the host would look for them."""
    lib = f"'{prefix}'/lib"
    binaries = f"'{prefix}'/bin/dshost{{,-mlflow}} {lib}/libdshost-*.so* {lib}/dshost/*.so"
    search = f"LD_LIBRARY_PATH={lib}/dshost/carried:{lib}/dshost/libtorch/lib"
    missing = re.findall(r"(\S+) => not found", root.as_user(f"{search} ldd {binaries}"))
    return set(missing) - {"libtorch_cuda.so", "libc10_cuda.so"}


class TestDeb:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def installed(cls, root):
        root.apt("update")
        root.apt("install /mnt/dshost_*.deb /mnt/dshost-libtorch_*.deb")

    def test_an_ordinary_user_trains_with_no_compiler(self, root):
        assert not root.has("/usr/bin/cc")
        assert not root.has("/usr/bin/python3")
        summary = train(root, TRAIN)
        assert summary["status"] == "finished"
        assert summary["metrics"]["val/accuracy"] > 0.85
        assert train(root, BRIEFLY)["step"] == 20

    def test_the_dependencies_cover_every_plugin(self, root):
        assert missing_libraries(root, "/usr") == set()
        assert root.has("/usr/share/man/man1/dshost.1")
        assert root.has("/usr/share/bash-completion/completions/dshost")

    def test_the_sites_link_overrides_the_packaged_libtorch(self, root):
        root.as_root("ln -s /opt/torch /etc/dshost/libtorch")
        assert "/etc/dshost/libtorch (a link to /opt/torch)" in root.as_user(BRIEFLY, status=2)
        root.as_root("cp -al /usr/lib/dshost/libtorch /opt/torch")
        assert train(root, BRIEFLY)["step"] == 20
        root.as_root("rm -r /etc/dshost/libtorch /opt/torch")

    def test_the_cuda_plugin_is_apart(self, root, packages):
        if not list(packages.glob("dshost-cuda_*.deb")):
            pytest.skip("LibTorch has no CUDA")
        root.as_user("dshost help cuda", status=2)
        root.apt("install /mnt/dshost-cuda_*.deb")
        root.as_user("dshost help cuda")

    @pytest.mark.parametrize("kind", ["callback", "model", "strategy"])
    def test_a_template_builds_and_passes_the_check(self, root, kind):
        root.apt("install --no-install-recommends /mnt/dshost-dev_*.deb g++ cmake make")
        name = f"my_{kind}"
        root.as_user(f"dshost new {kind} {name}; cd {name}; cmake -B build; cmake --build build")
        root.as_user(f"dshost check {name}/build/{name}.so")

    def test_a_classifier_goes_all_the_way_to_a_calling_program(self, root):
        root.apt("install --no-install-recommends /mnt/dshost-dev_*.deb g++ cmake make pkg-config")
        root.as_user(
            """dshost new classifier topics; cd topics; cmake -B build; cmake --build build
            g++ -std=c++20 call.cpp $(pkg-config --cflags --libs dshost-infer) -o ../by-pkg-config
            dshost build/topics.so --model.data train.tsv --model.val-data val.tsv \\
                --devices 2 --run-dir run
            cut -f2 val.tsv > ../texts
            dshost predict --config run/config.json --resume best --devices 1 --batch-size 9 \\
                --model.input ../texts --output ../expected.jsonl
            dshost pack run -o packed; cd; mv topics/packed moved; mv topics/build/call-topics .
            rm -r topics"""
        )
        lines = (root.path / "home/user/expected.jsonl").read_text().splitlines()
        expected = [(row["label"], np.float32(row["confidence"])) for row in map(json.loads, lines)]
        assert [label for label, _ in expected] == ["weather", "cooking", "sport"] * 3
        for program in ("call-topics", "by-pkg-config"):
            printed = root.as_user(f"xargs -d '\\n' ./{program} moved < texts")
            rows = map(str.split, printed.splitlines())
            assert [(label, np.float32(number)) for label, number in rows] == expected

    def test_the_sites_defaults_apply_and_outlast_reinstalling_and_removal(self, root):
        root.as_root("echo 'log-every: 7' >> /etc/dshost/defaults.yaml")
        root.apt("install --reinstall /mnt/dshost_*.deb")
        assert json.loads(root.as_user("dshost --print-config fashion_mnist"))["log-every"] == 7
        root.apt("remove dshost")
        assert left_of_dshost(root) == {"/etc/dshost", "/etc/dshost/defaults.yaml"}
        root.apt("purge dshost")
        assert left_of_dshost(root) == set()


class TestTarball:
    PREFIX = "/opt/moved é"

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def unpacked(cls, root, packages):
        (tarball,) = packages.glob("*.tar.zst")
        output("tar", "-xf", tarball, "-C", root.path / "srv")
        root.apt("update")
        root.apt("install --no-install-recommends libcurl4")
        root.as_root(f"mv /srv/dshost-* '{cls.PREFIX}'")
        shutil.copytree(DATA, root.path / DATA[1:])

    def test_it_trains_on_the_bare_system_after_being_moved(self, root):
        assert missing_libraries(root, self.PREFIX) == set()
        assert train(root, f"'{self.PREFIX}'/bin/{BRIEFLY}")["step"] == 20

    def test_no_file_names_a_folder_of_the_build_machine(self, root):
        search = ["grep", "-rlF", *(f"-e{folder}/" for folder in (ROOT, BUILD, LIBTORCH))]
        found = subprocess.run([*search, root.path / "opt"], capture_output=True, check=False)
        assert (found.returncode, found.stdout) == (1, b"")
        assert root.as_root("find /opt -lname '/*'") == ""

    def test_what_it_carries_comes_with_its_licence(self, root):
        licences = root.path / self.PREFIX[1:] / "share/doc"
        versions = (licences / "dshost/carried/versions.txt").read_text()
        carried = re.findall(r"^[^:\s]+", versions, re.MULTILINE)
        assert "libzip4" in carried
        assert all((licences / f"dshost/carried/{name}.copyright").exists() for name in carried)
        assert list(licences.glob("dshost-libtorch/torch-*/LICENSE"))

    def test_module_load_finds_it_through_a_link(self, root):
        root.apt("install --no-install-recommends environment-modules")
        modules = "/usr/share/modules/modulefiles/dshost"
        root.as_root(f"mkdir {modules}; ln -s '{self.PREFIX}'/share/modulefiles/dshost/* {modules}")
        root.as_user("dshost --version", status=127)
        assert train(root, f"module load dshost; {BRIEFLY}")["step"] == 20


def make_rpm(folder, tag, names):
    """An empty package that provides or requires those names."""
    tags = {"Name": "base", "Version": 1, "Release": 1, "Summary": "-", "License": "-"}
    spec = [f"{key}: {value}" for key, value in tags.items()]
    spec += [*(f"{tag}: {name}" for name in names), "%description", "%files"]
    (folder / "base.spec").write_text("\n".join(spec))
    output("rpmbuild", "-bb", "--define", f"_topdir {folder}", folder / "base.spec")
    return next(folder.rglob("base*.rpm"))


def provided_by(libraries):
    return output("/usr/lib/rpm/elfdeps", "--provides", *libraries).split()


def rpm_in(root):
    return ["rpm", "--root", root.path, "--dbpath", "/var/lib/rpm"]


class TestRpm:
    @pytest.fixture
    def base(self, root, tmp_path):
        """A package that tells rpm of the libraries that the system must have, and of no others."""
        root.apt("update")
        root.apt("install --no-install-recommends libcurl4")
        system = "libc6 libgcc-s1 libstdc++6 libcurl4 libssl3 zlib1g"
        listing = root.as_root(f"dpkg --listfiles {system}")
        names = re.findall(r"^/(\S+-gnu/[^/\s]+\.so\.\d+)$", listing, re.MULTILINE)
        return make_rpm(tmp_path, "Provides", provided_by(root.path / name for name in names))

    def test_they_offer_none_of_their_private_libraries(self, packages):
        assert ".so" not in output("rpm", "-qp", "--provides", *packages.glob("*.rpm"))

    def test_they_need_only_the_systems_libraries_to_train(self, root, packages, base):
        rpm = rpm_in(root)
        install = [*rpm, "--install", *packages.glob("*.rpm")]
        alone = subprocess.run(install, capture_output=True, text=True, check=False)
        assert "libc.so.6()(64bit) is needed by dshost-1" in alone.stderr
        assert "libcurl.so.4()(64bit) is needed by dshost-1" in alone.stderr
        output(*install, base)
        shutil.copytree(DATA, root.path / DATA[1:])
        assert missing_libraries(root, "/usr") == set()
        assert train(root, BRIEFLY)["step"] == 20

        root.as_root("echo 'log-every: 7' >> /etc/dshost/defaults.yaml")
        output(*rpm, "--erase", *output(*rpm, "--query", "--all").split())
        assert left_of_dshost(root) == {"/etc/dshost", "/etc/dshost/defaults.yaml.rpmsave"}


def unpack(package, folder):
    if package.suffix == ".whl":
        zipfile.ZipFile(package).extractall(folder)
    elif package.suffix == ".deb":
        output("dpkg-deb", "--extract", package, folder)
    elif package.suffix == ".rpm":
        output("sh", "-c", 'rpm2archive -n - <"$0" | tar -x -C "$1"', package, folder)
    else:
        output("tar", "-xf", package, "-C", folder)


class TestRhel9:
    @pytest.mark.parametrize("kind", ["rpm", "tar.zst", "whl", "deb"])
    def test_no_file_needs_a_library_or_symbol_version_that_it_lacks(
        self, packages, tmp_path, kind
    ):
        for package in packages.glob(f"*.{kind}"):
            unpack(package, tmp_path)
        if kind == "deb":
            # They hold the same binaries, but leave it to apt to bring what the others carry.
            line = ["cmake", "--install", BUILD, "--component", "carried", "--prefix", tmp_path]
            output(*line)
        faults = rhel9.faults_of(tmp_path)
        shutil.rmtree(tmp_path)
        assert faults == set()

    def test_it_meets_what_the_rpms_require(self, packages, tmp_path):
        too_new = ["libstdc++.so.6(GLIBCXX_3.4.30)(64bit)", "libzip.so.4()(64bit)"]
        unmet = rhel9.unmet_requirements(make_rpm(tmp_path, "Requires", too_new))
        assert unmet == {"GLIBCXX_3.4.30", "libzip.so.4"}
        for package in packages.glob("*.rpm"):
            assert rhel9.unmet_requirements(package) == set(), package.name

    @pytest.fixture(scope="class")
    @classmethod
    def root(cls, packages, tmp_path_factory):
        folder = tmp_path_factory.mktemp("rhel9")
        root = Rhel9Root(folder)
        base = make_rpm(folder, "Provides", provided_by(root.libraries))
        output(*rpm_in(root), "--install", base, *packages.glob("*.rpm"))
        shutil.copytree(DATA, root.path / DATA[1:])
        yield root
        shutil.rmtree(folder)

    def test_its_libraries_have_every_symbol_that_a_binary_calls(self, root):
        """Also those without a version, and of the binaries that no test here runs."""
        lib64, lib = root.path / "lib64", root.path / "usr/lib"
        as_ldd_r = {"LD_TRACE_LOADED_OBJECTS": "1", "LD_BIND_NOW": "1", "LD_WARN": "1"}
        as_ldd_r["LD_LIBRARY_PATH"] = f"{lib64}:{lib}/dshost/carried:{lib}/dshost/libtorch/lib"
        for binary in rhel9.binaries_in(root.path / "usr"):
            # These two need parts of LibTorch that no package holds.
            if not binary.name.startswith(("cuda.so", "_dshost_bridge")):
                line = [lib64 / "ld-linux-x86-64.so.2", "--inhibit-cache", binary]
                listing = output(*line, env=as_ldd_r, stderr=subprocess.STDOUT)
                assert f"libc.so.6 => {lib64}/" in listing
                assert not re.search("not found|undefined symbol|no version info", listing), listing

    def test_the_rpms_train_resume_and_report_on_its_libraries(self, root):
        requests = []

        def accept(request):
            requests.append(request)
            info = {"run_id": "1", "artifact_uri": "mlflow-artifacts:/1"}
            return 200, {"experiment": {"experiment_id": "1", "name": "a"}, "run": {"info": info}}

        with mock_server(accept) as url:
            line = [
                *BRIEFLY.split(),
                "--run-dir",
                "/run",
                "--plugin",
                "mlflow",
                "--mlflow.uri",
                url,
            ]
            root.run(*line)
            root.run(*line, "--max-steps", "40")
        assert Run(root.path / "run").summary["step"] == 40
        assert [request for request in requests if request.path.endswith("/runs/log-batch")]


def test_the_wheels_are_of_the_same_release(packages):
    version = dshost("--version").stdout.split()[1]
    assert (packages / f"dshost-{version}-py3-none-any.whl").exists()
    assert (packages / f"dshost-{version}-py3-none-linux_x86_64.whl").exists()
