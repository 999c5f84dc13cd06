"""On PYTHONPATH, this notes where each of Ray's Python processes connects, and keeps it local."""

import os
import socket
import sys
from pathlib import Path

LOCAL = (None, "", "localhost", "127.0.0.1", "::1", socket.gethostname())


def note(line):
    with Path(os.environ["DSHOST_TEST_CONNECTIONS"]).open("a") as file:
        file.write(f"{line}\n")


def audit(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in LOCAL:
        note(f"outside {host}")
        raise ConnectionRefusedError(host)


note("watching " + " ".join(Path(word).name for word in sys.orig_argv[1:3]))
sys.addaudithook(audit)
