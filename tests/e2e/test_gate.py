"""Only a job's own ranks reach its store. Every address here is on loopback."""

import contextlib
import os
import socket
import stat
import struct

import pytest

from harness import wait_until
from processes import finish, launched, listeners_of, logged_step, ranks_of, run_until
from test_nodes import free_port, node, require

HOST = "127.0.0.2"
NOBODY = 65534
# In c10d's protocol: the greeting, then a question for the number of keys, asked often enough to
# fill the place of a key.
COUNT_KEYS = struct.pack("=BI", 0, 0x3C85F7CE) + bytes([7]) * 40


def store_answers(endpoint, user=None):
    own_user = os.geteuid()
    os.seteuid(own_user if user is None else user)
    try:
        client = socket.socket()
    finally:
        os.seteuid(own_user)
    with client, contextlib.suppress(ConnectionError, TimeoutError):
        client.settimeout(1)  # a filter drops the attempt without a word
        client.connect((str(endpoint[0]), endpoint[1]))
        client.settimeout(60)
        client.sendall(COUNT_KEYS)
        return bool(client.recv(8))
    return False


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def start(tmp_path, port):
    def start(rank, *line, directory="run"):
        place = [*node(rank, f"{HOST}:{port}"), "--run-dir", tmp_path / directory]
        return stack.enter_context(launched(*place, *line, "toy"))

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def job(start, tmp_path):
    launchers = [start(rank, "--max-steps", 10**9, "--log-every", 1) for rank in (0, 1)]
    run_until(launchers[0], lambda: logged_step(tmp_path / "run") > 0)
    return launchers


def test_the_store_answers_only_through_the_doors_of_the_jobs_own_user(job, port):
    first, second = (set(listeners_of(launcher.pid)) for launcher in job)
    of_ranks = {each for one in job for pid in ranks_of(one) for each in listeners_of(pid)}
    assert all(address.is_loopback for address, _ in first | second | of_ranks)
    [entrance] = [each for each in first if (str(each[0]), each[1]) == (HOST, port)]
    [store] = first & of_ranks
    doors = (first | second) - {entrance, store}

    assert not store_answers(entrance)
    assert not store_answers(store)
    assert [store_answers(door) for door in doors] == [True, True]
    require(os.geteuid() == 0, "needs root to act as another user")
    assert [store_answers(door, NOBODY) for door in doors] == [False, False]
    job[0].terminate()
    for launcher in job:
        finish(launcher, 75)


def test_a_process_with_another_run_directory_is_not_admitted(start, tmp_path):
    first = start(0, "--max-steps", 2)
    wait_until(lambda: any(tmp_path.glob("run/logs/.pass-*[0-9]")))
    [secret] = tmp_path.glob("run/logs/.pass-*")
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600
    stranger = start(1, "--max-steps", 2, "--timeout", 0.2, directory="other")
    assert "it has not written its connection key to" in finish(stranger, 1)

    for launcher in [start(1, "--max-steps", 2), first]:
        finish(launcher, 0)
    assert not secret.exists()


def test_the_key_of_a_killed_attempt_does_not_mislead_the_next(start, tmp_path):
    killed = start(0)
    wait_until(lambda: any(tmp_path.glob("run/logs/.pass-*[0-9]")))
    killed.kill()
    killed.wait()
    for launcher in [start(rank, "--max-steps", 2) for rank in (1, 0)]:
        finish(launcher, 0)
