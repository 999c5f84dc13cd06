"""`dshost new` writes projects that work, by the commands of their READMEs and of the manual."""

import json

import pytest

from harness import ROOT, Run, dshost, fit
from manual import FULL, Shell, blocks_of, follow, used_by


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
    Shell(tmp_path / "tick").run(blocks_of(tmp_path / "tick/README.md")[0].text.splitlines()[0])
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


def test_the_cpp_callback_counts_across_a_stop(tmp_path):
    line = ["toy", "--plugin", "my_cpp_callback", "--my_cpp_callback.goal", 100, "--max-epochs", 9]
    fit(tmp_path, *line, "--stop-at-step", 60, status=75)
    run = fit(tmp_path, *line)
    assert (run.summary["step"], run.summary["stopped_early"]) == (80, True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cpp-callback", "model", "classifier", "strategy"])
def test_the_commands_of_a_readme_work(tmp_path, kind):
    dshost("new", kind, "first-try", cwd=tmp_path)
    printed = follow(tmp_path / "first-try/README.md", tmp_path / "first-try")
    assert " 0 failed, 0 skipped" in printed


def test_the_guide_to_plugins_works(tmp_path):
    follow("docs/guides/write-a-plugin.md", tmp_path, HOME=str(tmp_path))
    if FULL:
        with (tmp_path / "tick/CMakeLists.txt").open("a") as project:
            project.writelines(used_by(__file__, "docs/guides/write-a-plugin.md"))
        Shell(tmp_path / "tick").run("cmake -B build && ctest --test-dir build --no-tests=error")


@pytest.mark.slow
def test_the_guide_to_models_works(tmp_path):
    follow("docs/guides/write-a-model.md", tmp_path)
    assert Run(tmp_path / "disc/run").series("val/accuracy")[-1] > 0.9


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "usage: dshost new callback|cpp-callback|model|classifier|strategy NAME"),
        (["modle", "mine"], "did you mean model"),
        (["optimizer", "mine"], "use callback, cpp-callback, model, classifier or strategy"),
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
