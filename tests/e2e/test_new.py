"""`dshost new` writes projects that work, by the commands of their READMEs and of the manual."""

import json
import os
import re
import shlex
import subprocess

import pytest

from harness import BUILD, ROOT, dshost, environment, fit


def shell_blocks(page):
    return re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def shell(script, folder):
    """With the build tree as the prefix, and without the tests' plugins."""
    variables = environment(
        PATH=f"{BUILD / 'bin'}{os.pathsep}{os.environ['PATH']}",
        PKG_CONFIG_PATH=str(BUILD / "share" / "pkgconfig"),
        DSHOST_PLUGIN_PATH="",
        HOME=str(folder),
    )
    result = subprocess.run(
        ["sh", "-e", "-c", script],
        cwd=folder,
        env=variables,
        capture_output=True,
        text=True,
        timeout=3600,
        check=False,
    )
    assert result.returncode == 0, f"{script}\n{result.stdout}\n{result.stderr}"
    return result.stdout


@pytest.mark.parametrize(
    ("kind", "suffix"), [("callback", "c"), ("model", "cpp"), ("strategy", "cpp")]
)
def test_a_project_is_the_template_under_its_name(tmp_path, kind, suffix):
    dshost("new", kind, "2nd-try", cwd=tmp_path)
    written = {path.name: path.read_text() for path in (tmp_path / "2nd-try").iterdir()}
    assert set(written) == {f"2nd-try.{suffix}", "CMakeLists.txt", "README.md"}
    for template in (ROOT / "host" / "new" / "templates" / kind).iterdir():
        expected = template.read_text().replace(f"my_{kind}", "2nd-try")
        assert written[template.name.replace(f"my_{kind}", "2nd-try")] == expected


def test_the_callback_builds_with_one_line_and_counts_across_a_stop(tmp_path):
    dshost("new", "callback", "tick", cwd=tmp_path)
    shell(shell_blocks(tmp_path / "tick" / "README.md")[0].splitlines()[0], tmp_path / "tick")
    plugin = tmp_path / "tick" / "tick.so"
    assert (
        json.loads(dshost("plugins", "tick", "--plugin-dir", plugin.parent, "--json").stdout)[0][
            "libtorch"
        ]
        is None
    )
    fit(tmp_path / "run", "--plugin", plugin, "--stop-at-step", 50, "toy", status=75)
    assert fit(tmp_path / "run", "--plugin", plugin, "toy").series("tick/count") == [1, 2]


def test_the_model_learns_on_two_ranks_of_the_strategy(tmp_path):
    run = fit(tmp_path, "--plugin", "my_strategy", "--max-epochs", 3, "my_model")
    assert run.config["devices"] == 2
    assert run.series("val/accuracy")[-1] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["model", "strategy"])
def test_the_commands_of_a_readme_work(tmp_path, kind):
    dshost("new", kind, "first-try", cwd=tmp_path)
    printed = shell(
        "".join(shell_blocks(tmp_path / "first-try" / "README.md")), tmp_path / "first-try"
    )
    assert " 0 failed, 0 skipped" in printed


@pytest.mark.slow
def test_the_commands_of_the_manual_work(tmp_path):
    page = ROOT / "docs" / "plugins.md"
    script = "".join(shell_blocks(page))
    (lines,) = re.findall(r"^```cmake\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    script += f"echo {shlex.quote(lines)} >>CMakeLists.txt\n"
    printed = shell(script + "cmake -B build && ctest --test-dir build --no-tests=error", tmp_path)
    shown = re.findall(r"^ok  .*$", page.read_text(), re.MULTILINE)
    assert shown
    assert set(shown) <= set(printed.splitlines())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "usage: dshost new callback|model|strategy NAME"),
        (["modle", "mine"], "did you mean model"),
        (["optimizer", "mine"], "use callback, model or strategy"),
        (["model", "mine", "--width", "3"], "no option '--width'"),
        (["model", "Mine"], "lower-case"),
        (["model", "../mine"], "lower-case"),
        (["model", 'a"; rm x'], "lower-case"),
        (["model", ""], "lower-case"),
        (["model", "a" * 65], "up to 64"),
        (["callback", "optim"], "own words"),
        (["model", "test"], "own words"),
        (["callback", "early_stop"], "'early-stop' already names"),
        (["strategy", "fsdp"], "sharded.so"),
    ],
)
def test_a_bad_request_writes_nothing(tmp_path, words, message):
    (tmp_path / "here").mkdir()
    assert message in dshost("new", *words, status=2, cwd=tmp_path / "here").stderr
    assert list(tmp_path.rglob("*")) == [tmp_path / "here"]


@pytest.mark.parametrize("existing", ["mine", "mine/README.md"])
def test_what_exists_is_never_overwritten(tmp_path, existing):
    (tmp_path / existing).parent.mkdir(exist_ok=True)
    (tmp_path / existing).write_text("precious")
    before = list(tmp_path.rglob("*"))
    assert "exists" in dshost("new", "model", "mine", status=2, cwd=tmp_path).stderr
    assert list(tmp_path.rglob("*")) == before
    assert (tmp_path / existing).read_text() == "precious"
