"""What W&B has been given of one run, kept on disk so that nothing is given twice."""

import fcntl
from pathlib import Path

from dshost.wandb.source import UsageError, read_bytes

UNKNOWN = "?"


class Ledger:
    """Line N is the digest of the entry at W&B's step N. A last line, `= MARK`, closes it."""

    def __init__(self, path: Path, run_id: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a+")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise UsageError(f"another dshost-wandb is following this run: see {path}") from None
        except OSError:
            pass  # some cluster file systems are mounted without locks
        self._file.seek(0)
        self._lines = self._file.read().split("\n")[:-1]
        is_closed = bool(self._lines) and self._lines[-1].startswith("= ")
        self.mark = self._lines.pop()[2:] if is_closed else None
        self.digests = set(self._lines)
        self._run_id = run_id
        self._deletions = path.with_suffix(".deleted")  # the ids that W&B refuses, one a line

    @property
    def wandb_id(self) -> str:
        """The run's own id, and after each deletion in W&B the next of ID-2, ID-3 and so on."""
        deleted = len(read_bytes(self._deletions).split())
        return f"{self._run_id}-{deleted + 1}" if deleted else self._run_id

    def note_deletion(self) -> None:
        line = f"{self.wandb_id}\n"
        with self._deletions.open("a") as file:
            file.write(line)

    def __len__(self) -> int:
        return len(self._lines)

    def reopen(self, length: int) -> None:
        """W&B has the last word on how many entries it holds."""
        self._lines = self._lines[:length] + [UNKNOWN] * (length - len(self._lines))
        self.digests, self.mark = set(self._lines), None
        self._file.truncate(0)
        self._write("".join(f"{line}\n" for line in self._lines))

    def add(self, digest: str) -> None:
        self._lines.append(digest)
        self.digests.add(digest)
        self._write(f"{digest}\n")

    def close(self, mark: str | None = None) -> None:
        if mark is not None:
            self._write(f"= {mark}\n")
        self._file.close()

    def _write(self, text: str) -> None:
        self._file.write(text)
        self._file.flush()
