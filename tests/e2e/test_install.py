"""`cmake --install`, what plugins' projects find there, and which LibTorch is loaded."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import BUILD, PLUGINS, ROOT, TEST_PLUGINS, dshost, fit

LIBTORCH = (BUILD / "etc/dshost/libtorch").resolve()
CALLBACK = ROOT / "plugin_api/examples/histograms.c"
TRAIN = ["toy", "--max-steps", 2]


def run(*line, **options):
    options = {"capture_output": True, "text": True, "check": False} | options
    result = subprocess.run(list(map(str, line)), **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(prefix, **options):
    run("cmake", "--install", BUILD, "--prefix", prefix, **options)


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    install(folder / "first", env=os.environ | {"DESTDIR": ""})
    return (folder / "first").rename(folder / "moved é")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The URL of a repository of the API as it is now. It lacks the rest of dshost."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "plugin_api", folder / "plugin_api", symlinks=True)
    for name in ["CMakeLists.txt", "LICENSE", ".gitignore"]:
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    run(*git, "init", "--initial-branch=main")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message=Everything")
    return f"file://localhost{folder}"


@pytest.fixture
def prefix(moved, tmp_path, monkeypatch):
    """A copy to change, which the harness runs."""
    copy = shutil.copytree(moved, tmp_path / "prefix", symlinks=True, copy_function=os.link)
    monkeypatch.setattr("harness.DSHOST", copy / "bin/dshost")
    return copy


def link_libtorch(prefix, target):
    link = prefix / "etc/dshost/libtorch"
    link.unlink()
    if target is not None:
        link.symlink_to(target)
    return link


def cpu_half(folder):
    """A LibTorch of the right release that cannot load its CUDA half."""
    (folder / "lib").mkdir(parents=True)
    listing = run("ldd", LIBTORCH / "lib/libtorch_cpu.so")
    linked = [Path(line.split()[2]) for line in listing.splitlines() if "=> /" in line]
    # A shared MKL, as conda's LibTorch has, opens its kernels by name from beside itself.
    for library in {LIBTORCH / "lib/libtorch_cpu.so", *linked, *LIBTORCH.glob("lib/libmkl_*")}:
        link = folder / "lib" / library.name
        if library.resolve().is_relative_to(LIBTORCH.parent) and not link.exists():
            link.symlink_to(library)
    return folder


def build_project(folder, *lines, options=()):
    preamble = ["cmake_minimum_required(VERSION 3.18)", "project(mine C)"]
    (folder / "CMakeLists.txt").write_text("\n".join([*preamble, *lines]))
    run("cmake", "-G", "Ninja", "-S", folder, "-B", folder / "build", *options)
    run("cmake", "--build", folder / "build")
    return folder / "build"


def test_a_moved_installation_trains_as_the_build_does(moved, tmp_path, monkeypatch):
    expected = fit(tmp_path / "built", *TRAIN).weights_hash
    monkeypatch.setattr("harness.DSHOST", moved / "bin/dshost")
    assert fit(tmp_path / "installed", *TRAIN).weights_hash == expected


def test_everything_that_was_built_is_installed(moved):
    def libraries(prefix):
        files = (prefix / "lib").rglob("*.*")
        return {path.relative_to(prefix) for path in files if path.suffix in (".so", ".private")}

    assert libraries(moved) == libraries(BUILD)
    assert {path.name for path in (moved / "bin").iterdir()} == {
        "dshost",
        "dshost-mlflow",
        "dshost-srun",
    }
    assert run(moved / "bin/dshost-mlflow", "--help").startswith("Usage: dshost-mlflow")


def test_no_installed_file_names_a_folder_of_this_machine(moved):
    folders = [os.fsencode(f"{folder}/") for folder in (ROOT, BUILD, LIBTORCH)]
    files = [path for path in moved.rglob("*") if path.is_file()]
    assert len(files) > 50
    assert [path for path in files if any(map(path.read_bytes().__contains__, folders))] == []


def test_the_installed_manual_has_the_headers_and_examples_that_it_links_to(moved):
    targets = [
        page.parent / link
        for page in (moved / "share/doc/dshost/docs").rglob("*.md")
        for link in re.findall(r"\]\(((?:\.\./)+plugin[^)#]*)", page.read_text())
    ]
    assert len(targets) > 20
    assert [target for target in targets if not target.exists()] == []


def test_installing_again_keeps_the_sites_settings(tmp_path):
    env = os.environ | {"DESTDIR": str(tmp_path)}
    install("/usr", env=env)
    defaults = tmp_path / "etc/dshost/defaults.yaml"
    assert defaults.read_text() == (ROOT / "packaging/defaults.yaml").read_text()
    defaults.write_text("threads: 3\n")
    link = link_libtorch(tmp_path, "/not/mounted/here")
    install("/usr", env=env)
    assert (defaults.read_text(), link.readlink()) == ("threads: 3\n", Path("/not/mounted/here"))
    assert not (tmp_path / "usr/etc").exists()


@pytest.mark.parametrize("where", ["installed", "built"])
def test_find_package_gives_the_api_the_program_and_its_libtorch(moved, tmp_path, where):
    prefix = moved if where == "installed" else BUILD
    build = build_project(
        tmp_path,
        "find_package(dshost 2 QUIET)",
        'file(WRITE too-new.txt "${dshost_FOUND}")',
        "find_package(dshost 1.0 REQUIRED)",
        f'dshost_add_plugin(histograms LIBTORCH SOURCES "{CALLBACK}")',
        "add_custom_target(ask ALL dshost::dshost help $<TARGET_FILE:histograms_plugin> > said)",
        options=[f"-DCMAKE_PREFIX_PATH={prefix}"],
    )
    assert (tmp_path / "too-new.txt").read_text() == "0"
    assert "histograms" in (build / "said").read_text()
    assert f"={LIBTORCH}/lib/libtorch_cpu.so" in (build / "CMakeCache.txt").read_text()


def test_pkg_config_builds_a_callback_that_every_user_finds(prefix, tmp_path):
    script = """
        cc -shared -fPIC $(pkg-config --cflags dshost) "$0" \
            -o "$(pkg-config --variable plugindir dshost)/histograms.so"
    """
    env = os.environ | {"PKG_CONFIG_PATH": str(prefix / "share/pkgconfig")}
    run("sh", "-c", script, CALLBACK, env=env)
    assert "histograms" in dshost("plugins", env={"DSHOST_PLUGIN_PATH": ""}).stdout


def test_a_plugin_fetches_the_api_from_a_git_url_and_builds_nothing_else(repository, tmp_path):
    build = build_project(
        tmp_path,
        "include(FetchContent)",
        f"FetchContent_Declare(dshost GIT_REPOSITORY {repository} GIT_TAG main)",
        "FetchContent_MakeAvailable(dshost)",
        f'dshost_add_plugin(histograms SOURCES "{CALLBACK}")',
    )
    assert [path.name for path in build.rglob("*.o")] == ["histograms.c.o"]
    assert "LibTorch" not in (build / "CMakeCache.txt").read_text()
    assert "histograms" in dshost("help", build / "histograms.so").stdout


def test_a_plugin_gets_the_sites_libtorch_whatever_its_own_search_path(prefix, tmp_path):
    model = (TEST_PLUGINS / "toy.so").read_bytes()
    assert os.fsencode(LIBTORCH) in model
    nowhere = b"/" + b"x" * (len(os.fsencode(LIBTORCH)) - 1)
    (tmp_path / "toy.so").write_bytes(model.replace(os.fsencode(LIBTORCH), nowhere))
    assert fit(tmp_path / "run", tmp_path / "toy.so", "--max-steps", 2).summary["step"] == 2


def test_the_packaged_libtorch_serves_unless_the_site_names_one(prefix, tmp_path):
    cpu_half(prefix / "lib/dshost/libtorch")
    link = link_libtorch(prefix, tmp_path / "unmounted")
    refused = fit(tmp_path / "run", *TRAIN, status=2).stderr
    assert f"cannot load LibTorch from {link} (a link to {tmp_path}/unmounted)" in refused
    link.unlink()
    assert fit(tmp_path / "run", *TRAIN).summary["step"] == 2


def test_without_libtorch_listing_works_and_training_says_how_to_get_one(prefix, tmp_path):
    link = link_libtorch(prefix, None)
    assert "ddp" in dshost("plugins").stdout
    refused = fit(tmp_path / "run", *TRAIN, "--devices", 2, status=2).stderr
    assert refused.count(f"install dshost-libtorch, or make {link} a link to") == 1


@pytest.mark.skipif(not (PLUGINS / "cuda.so").exists(), reason="LibTorch has no CUDA")
def test_the_cuda_plugin_says_so_if_libtorch_lacks_its_cuda_half(prefix, tmp_path):
    link_libtorch(prefix, cpu_half(tmp_path / "torch"))
    gpu = {"LD_LIBRARY_PATH": str(TEST_PLUGINS / "mock-driver"), "TEST_GPUS": "1"}
    refused = fit(tmp_path / "run", *TRAIN, status=2, env=gpu).stderr
    assert "libtorch_cuda.so: cannot open" in refused
    assert "or pass --accelerator cpu" in refused


def test_pip_installs_the_python_package_from_a_git_url(repository, tmp_path):
    url = f"dshost @ git+{repository}#subdirectory=plugin_api/python"
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    run(*pip, "--target", tmp_path, url)
    env = {"PYTHONPATH": str(tmp_path)}
    assert run(tmp_path / "bin/dshost-tune", "--help", env=env).startswith("usage: dshost-tune")
    version = dshost("--version").stdout.split()[1]
    assert (tmp_path / f"dshost-{version}.dist-info/licenses/LICENSE").exists()
