"""Collectives between CPU ranks, through shared memory and through Gloo."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest
import torch

from harness import Run, command, environment, fit
from processes import finish, launched, logged_step, ranks_of, run_until
from test_nodes import namespaces, require, start, start_apart  # noqa: F401 (fixtures)

TRAINING = ["--max-steps", 8, "--log-every", 1, "toy"]
ENDLESS = ["--max-steps", 10**9, "--log-every", 1, "toy"]
TRANSPORTS = ["shared-memory", "gloo"]
OPERATIONS = ["sum", "broadcast", "all_gather", "sum_scatter", "all_to_all"]
EXACT = [torch.uint8, torch.int8, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
CONTAINER = ["unshare", "--pid", "--kill-child", "--mount-proc"]


def bytes_of(tensor):
    return tensor.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def perform(directory, transport, script, status=0):
    """Runs (group, operation, a tensor for each rank) all at once; gives each rank's results."""
    directory.mkdir(exist_ok=True)
    lines = []
    for name, (group, operation, inputs) in enumerate(script):
        lines.append(f"{name} {group} {operation} {str(inputs[0].dtype).removeprefix('torch.')}\n")
        for rank, tensor in enumerate(inputs):
            (directory / f"{name}.{rank}.in").write_bytes(bytes_of(tensor))
    (directory / "script").write_text("".join(lines))
    ranks = len(script[0][2])
    line = ["--devices", ranks, "--cpu.collectives", transport, "--max-steps", 1]
    line += ["--plugin", "collectives", "--collectives.directory", directory]
    run = fit(directory / "run", *line, "toy", status=status)
    if status != 0:
        return run.stderr
    assert set(transports(run)) == {"Gloo" if transport == "gloo" else "shared memory"}
    return [
        [(directory / f"{name}.{rank}.out").read_bytes() for rank in range(ranks)]
        for name in range(len(script))
    ]


def transports(run):
    """Of rank 0's groups, in the order in which they were made."""
    lines = (run.directory / "logs/rank-0.log").read_text().splitlines()
    return [line.partition("talks through ")[2] for line in lines if "talks through" in line]


def expected(group, operation, inputs, rank):
    members, place = (inputs, rank) if group == "all" else (inputs[rank % 2 :: 2], rank // 2)
    if operation == "broadcast":
        return members[-1]
    if operation == "all_gather":
        return torch.cat(members)
    if operation == "all_to_all":
        return torch.cat([member.tensor_split(len(members))[place] for member in members])
    total = functools.reduce(torch.add, members)
    return total if operation == "sum" else total.tensor_split(len(members))[place]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_every_collective_and_type_agrees_with_pytorch(transport, tmp_path):
    torch.manual_seed(0)
    script = [
        (group, operation, list(torch.randint(0, 30, (4, count)).to(dtype)))
        for group in ("all", "half")
        for operation in OPERATIONS
        for dtype in EXACT + FLOATS
        for count in (4, 40_004)
    ]
    script.append(("all", "all_gather", list(torch.rand(4, 5) < 0.5)))
    for case, results in zip(script, perform(tmp_path, transport, script), strict=True):
        wrong = [r for r in range(4) if results[r] != bytes_of(expected(*case, r))]
        assert not wrong, (*case[:2], case[2][0].dtype, case[2][0].numel())


@pytest.mark.parametrize("ranks", [3, pytest.param(5, marks=pytest.mark.slow)])
def test_sums_round_as_on_gloo(ranks, tmp_path):
    torch.manual_seed(ranks)
    script = [
        ("all", operation, list(torch.randn(ranks, count * scale, dtype=dtype)))
        for operation, scale in (("sum", 1), ("sum_scatter", ranks))
        for dtype in FLOATS
        for count in (1, 2, 7, 100, 1001, 70_001)
    ]
    # Past two mebibytes a rank, Gloo cuts a tensor differently.
    script.append(("all", "sum", list(torch.randn(ranks, ranks * 2**20 + 12_346).bfloat16())))
    script.append(("all", "sum", list(torch.randn(ranks, ranks * 2**19 + 12_346))))
    ours, gloos = (perform(tmp_path / name, name, script) for name in TRANSPORTS)
    assert [i for i in range(len(script)) if ours[i] != gloos[i]] == []
    assert ours[-1][0] != bytes_of(expected(*script[-1], 0)), "any order would have passed"


def test_every_16_bit_value_is_added_and_rounded_as_by_pytorch(tmp_path):
    torch.manual_seed(0)
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).repeat(4)[: 3 * 2**16]
    near = (every + torch.randint(-3000, 3000, (2, every.numel()))).to(torch.int16)
    script = [
        ("all", "sum_scatter", [bits.view(dtype) for bits in (every, *others)])
        for dtype in (torch.float16, torch.bfloat16)
        for others in (near, torch.zeros_like(near))
    ]
    results = perform(tmp_path, "shared-memory", script)
    for (_, _, (a, b, c)), parts in zip(script, results, strict=True):
        ours = torch.frombuffer(bytearray(b"".join(parts)), dtype=a.dtype)
        torch.testing.assert_close(ours, a + b + c, rtol=0, atol=0, equal_nan=True)


def test_ranks_that_disagree_on_a_size_are_told_so(tmp_path):
    stderr = perform(tmp_path, "auto", [("all", "sum", [torch.ones(3), torch.ones(4)])], status=1)
    assert (
        "rank 0 started an all-reduce of 3 float32 values, and rank 1 an all-reduce of 4" in stderr
    )


def test_a_tensor_that_does_not_divide_among_the_ranks_is_refused(tmp_path):
    stderr = perform(tmp_path, "auto", [("all", "sum_scatter", list(torch.ones(2, 5)))], status=1)
    assert "5 float32 values does not divide into 2 parts" in stderr


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "sharded --sharded.wire bf16"])
def test_a_run_may_change_transport_and_stays_exact(strategy, tmp_path):
    line = ["--devices", 3, "--plugin", *strategy.split(), *TRAINING]
    unbroken = fit(tmp_path / "unbroken", *line)
    assert transports(unbroken) == ["shared memory"]
    fit(tmp_path / "run", "--cpu.collectives", "gloo", "--stop-at-step", 4, *line, status=75)
    resumed = fit(tmp_path / "run", *line)
    assert transports(resumed) == ["Gloo", "shared memory"]
    assert "bit for bit" not in resumed.stderr
    assert resumed.weights_hash == unbroken.weights_hash


def test_killing_every_process_leaves_no_memory_behind(tmp_path):
    with launched("--run-dir", tmp_path, "--devices", 2, *ENDLESS) as launcher:
        run_until(launcher, lambda: logged_step(tmp_path) > 0)
        maps = [Path(f"/proc/{pid}/maps").read_text() for pid in ranks_of(launcher)]
        os.killpg(launcher.pid, signal.SIGKILL)
    shared = [line for text in maps for line in text.splitlines() if " rw-s " in line]
    assert sum("/memfd:dshost-" in line for line in shared) == 2
    assert [line for line in shared if " /" in line and not line.endswith("(deleted)")] == []


@pytest.fixture
def start_pair(tmp_path):
    """Two dshost processes of one rank each, which no launcher of theirs ties together."""

    def start_both(*arguments, second_under=()):
        with socket.create_server(("127.0.0.1", 0)) as server:
            job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
        processes = []
        for rank, under in enumerate([(), second_under]):
            process = subprocess.Popen(
                [*under, *command("--run-dir", tmp_path, "--threads", 1, *arguments)],
                env=environment(**job, WORLD_SIZE="2", RANK=str(rank)),
                stderr=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        return processes

    with contextlib.ExitStack() as stack:
        yield start_both


@pytest.fixture
def container():
    made = subprocess.run([*CONTAINER, "true"], check=False)
    require(made.returncode == 0, "needs the right to make namespaces")
    return CONTAINER


def test_a_rank_whose_peer_vanishes_does_not_wait_for_the_timeout(start_pair, tmp_path):
    first, second = start_pair("--timeout", 3600, *ENDLESS)
    run_until(first, lambda: logged_step(tmp_path) > 0)
    second.kill()
    assert "rank 1 ended before it had done its part" in finish(first, 1)


def test_ranks_in_separate_containers_use_gloo(start_pair, container, tmp_path):
    first, second = start_pair(*TRAINING, second_under=container)
    assert "rank 1 cannot share memory" in finish(first, 0)
    finish(second, 0)
    assert transports(Run(tmp_path)) == ["Gloo"]


def test_shared_memory_that_is_demanded_and_impossible_is_refused(start_pair, container):
    for process in start_pair("--cpu.collectives=shared-memory", *TRAINING, second_under=container):
        assert "rank 1 cannot share memory" in finish(process, 2)


def test_across_nodes_only_groups_within_a_node_share_memory(start_apart, tmp_path):  # noqa: F811
    sharded = ["--plugin", "zero2", "--sharded.ranks", 2, *TRAINING]
    for launcher in start_apart("--run-dir", "run", "--devices", 2, *sharded):
        assert "cannot share" not in finish(launcher, 0)
    run = Run(tmp_path / "run")
    assert transports(run) == ["Gloo", "shared memory", "Gloo"]  # all, shards, replicas
    assert run.weights_hash == fit(tmp_path / "local", "--devices", 4, *sharded).weights_hash
