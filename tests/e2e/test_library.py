"""libdshost-infer calls a packed model within this very process."""

import ctypes
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from classifiers import PLUGIN, TEMPLATE, TEXTS, predict, rebuild, train
from harness import BUILD, dshost, fit
from manual import follow
from predictor import CallError, Predictor, lend

M_MMAP_THRESHOLD = -3


def packed(run):
    dshost("pack", run.directory, "-o", run.directory.parent / "packed")
    shutil.rmtree(run.directory)
    return run.directory.parent / "packed"


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    run = train(folder, "--devices", 2, "--max-epochs", 6)
    shutil.rmtree(folder / "project")
    return packed(run)


@pytest.fixture(scope="module")
def stateful(tmp_path_factory):
    """It has 32 MiB of parameters."""
    line = ["stateful", "--model.first-mean", 3, "--model.width", 2**22, "--max-steps", 1]
    quickly = ["--no-plugin", "ckpt", "--batch-size", 1, "--limit-val-batches", 0]
    return packed(fit(tmp_path_factory.mktemp("stateful") / "run", *line, *quickly))


def in_a_new_process(code, *arguments):
    line = [sys.executable, "-c", "import sys; from predictor import *\n" + code, *arguments]
    result = subprocess.run(line, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_the_templates_program_gives_the_numbers_of_predict(classifier, tmp_path):
    assert len((TEMPLATE / "call.cpp").read_text().splitlines()) <= 30
    rows = predict(tmp_path, classifier, "--batch-size", len(TEXTS))
    printed = subprocess.check_output([BUILD / "tests/bin/call-my_classifier", classifier, *TEXTS])
    called = [(label, np.float32(x)) for label, x in map(str.split, printed.decode().splitlines())]
    assert called == [(row["label"], np.float32(row["confidence"])) for row in rows]
    assert len({confidence for _, confidence in called}) == len(TEXTS)


def test_tensors_give_the_numbers_of_predict_and_stay_as_they_are(stateful, tmp_path):
    dshost("predict", stateful, "--batch-size", 8, "--threads", 1, "--run-dir", tmp_path)
    x = np.arange(8, dtype=np.float32)[:, None]
    outputs = Predictor(stateful)(x=x)
    np.testing.assert_equal(outputs, load_file(tmp_path / "predictions.safetensors"))
    assert (outputs["mean"][0], outputs["step"][0], x[0, 0]) == (3, 1, 0)


def resident_mib():
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def test_threads_share_the_parameters_but_not_the_buffers(stateful):
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**20)  # or malloc would keep what is freed
    model = Predictor(stateful, "model.pause=0.3")
    inputs = [np.full((1, 1), i, dtype=np.float32) for i in range(8)]
    alone = model(x=inputs[5])
    before = resident_mib()
    with ThreadPoolExecutor(len(inputs)) as threads:
        outputs = list(threads.map(lambda x: model(x=x), inputs))
    assert [output["first"][0] for output in outputs] == [i - 3 for i in range(8)]
    np.testing.assert_equal(outputs[5], alone)
    assert resident_mib() - before < 32
    before = resident_mib()
    model.close()
    assert before - resident_mib() > 30


def test_many_calls_from_many_threads_agree_with_one(classifier):
    model = Predictor(classifier)
    expected = [model.raw(text)["confidence"][0] for text in TEXTS]
    with ThreadPoolExecutor(6) as threads:
        found = threads.map(lambda text: model.raw(text)["confidence"][0], TEXTS * 100)
    assert list(found) == expected * 100


def test_a_newer_model_at_the_same_path_runs_its_own_code(classifier, tmp_path):
    served = shutil.copytree(classifier, tmp_path / "served")
    old = Predictor(served)
    rebuild(Path(shutil.copy(PLUGIN, tmp_path)))
    shutil.rmtree(served)
    dshost("pack", classifier, "--model", tmp_path / PLUGIN.name, "-o", served)
    assert set(Predictor(served).raw("rain")) == {"label", "CONFIDENCE"}
    assert set(old.raw("rain")) == {"label", "confidence"}


def test_a_model_that_reads_its_folder_goes_on_when_that_has_gone(tmp_path):
    (tmp_path / "table").write_text("needed")
    folder = packed(fit(tmp_path / "run", "stateful", "--model.table", tmp_path / "table"))
    model = Predictor(folder, "model.pause=0.05")
    shutil.rmtree(folder)
    inputs = [np.full((1, 1), i, dtype=np.float32) for i in range(4)]
    with ThreadPoolExecutor(len(inputs)) as threads:
        assert list(threads.map(lambda x: model(x=x)["first"][0], inputs)) == [0, 1, 2, 3]


def test_gpt_continues_the_callers_prompt(tmp_path):
    folder = packed(
        fit(tmp_path / "run", "gpt", "--model.data", TEMPLATE / "train.tsv", "--max-steps", 1)
    )
    prompts = np.array([list(b"rain"), list(b"bake")], dtype=np.int64)
    texts = Predictor(folder)(prompts=prompts, draws=np.zeros((2, 3)))["text"]
    assert [text[:4] for text in texts] == ["rain", "bake"]


def test_it_leaves_the_process_and_the_disk_alone(classifier):
    before = {path: path.stat().st_mtime_ns for path in classifier.parent.rglob("*")}
    code = """
import os, re
def facts():
    signals = re.findall(r"Sig(?:Blk|Ign|Cgt).*", open("/proc/self/status").read())
    return signals, os.listdir("/proc/self/fd"), os.listdir("/proc/self/task"), os.listdir()
before = facts()
model = Predictor(sys.argv[1], "threads=1")
print(model.raw("rain")["label"], model.description["model"]["name"])
assert facts() == before, (facts(), before)
"""
    assert in_a_new_process(code, classifier) == "['weather'] my_classifier\n"
    assert {path: path.stat().st_mtime_ns for path in classifier.parent.rglob("*")} == before


def test_it_uses_the_programs_own_libtorch_and_spares_its_settings(classifier):
    code = """
import os, torch
os.environ["DSHOST_TORCH_DIR"] = "/nowhere"
torch.set_num_threads(3)
state = torch.get_rng_state()
model = Predictor(sys.argv[1])
print(model.raw("rain")["label"], torch.get_num_threads(), state.equal(torch.get_rng_state()))
print("cpu/operators" in torch._C._dispatch_dump("aten::gelu"))
"""
    assert in_a_new_process(code, classifier) == "['weather'] 3 True\nTrue\n"


def test_a_bad_call_names_its_fault_and_the_model_goes_on(stateful, classifier):
    model, x = Predictor(stateful), np.ones((1, 1), dtype=np.float32)
    unsized, untyped = lend("x", x), lend("x", x)
    unsized.size, untyped.dtype = 0, b"F7"
    for call, status, message in [
        (lambda: model(z=x), 1, "the batch has no tensor 'x'; it has: z"),
        (lambda: model(x=np.ones((1, 3), dtype=np.float32)), 1, "cannot be multiplied"),
        (lambda: model(x=x[:0]), 2, "at least one sample"),
        (model, 2, "there are no inputs"),
        (lambda: model.call_arrays([unsized]), 2, "DSH_NAMED_ARRAY_SIZE"),
        (lambda: model.call_arrays([untyped]), 1, "F7"),
        (lambda: model.raw("text"), 2, "takes tensors only"),
    ]:
        with pytest.raises(CallError, match=re.escape(message)) as caught:
            call()
        assert (caught.value.status, "frame #" in str(caught.value)) == (status, False)
    assert model(x=x)["first"][0] == -2
    assert len(Predictor(classifier).raw("", "no word of this is known")["label"]) == 2


@pytest.mark.parametrize(
    ("folder", "settings", "message"),
    [
        ("nowhere", [], "nowhere does not exist"),
        ("..", [], "is not a packed model"),
        (".", ["threads"], "not of the form NAME=VALUE"),
        (".", ["thraeds=1"], "did you mean --threads"),
        (".", ["model.width=9"], "model.width: 32 -> 9"),
        (".", ["cpu.kernels=libtorch"], "for this whole process"),
    ],
)
def test_a_bad_opening_names_its_fault(classifier, folder, settings, message):
    Predictor(classifier).close()
    with pytest.raises(CallError, match=re.escape(message)):
        Predictor(classifier / folder, *settings)


def test_the_library_exports_its_api_alone_and_links_no_libtorch():
    library = BUILD / "lib/libdshost-infer.so"
    exported = subprocess.check_output(["nm", "-D", "--defined-only", "-j", library], text=True)
    declared = re.findall(r"\b(dshost_\w+)\(", (BUILD / "include/dshost/infer.h").read_text())
    assert set(exported.split()) == set(declared)
    assert "torch" not in subprocess.check_output(["readelf", "-d", library], text=True)


@pytest.mark.slow
def test_the_guide_works(tmp_path):
    follow("docs/guides/use-a-trained-model.md", tmp_path)
    assert (tmp_path / "topics/tuned/model.safetensors").exists()
