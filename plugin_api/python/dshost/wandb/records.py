"""Turns rows of metrics and items of media into what W&B logs."""

import hashlib
import heapq
import html
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import wandb

from dshost.wandb.source import Record, RunFiles, Tail

AXES = ("step", "epoch")
# A media key becomes part of a file's name.
LONGEST_MEDIA_KEY = 180


def digest_of(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Entry:
    record: Record
    media_key: str | None = None

    @property
    def step(self) -> int:
        return int(self.record["step"])

    @property
    def digest(self) -> str:
        """The same when a resumed run logs it again, though its timings are not."""
        kept = {
            name: value
            for name, value in self.record.items()
            if not name.startswith("time/") and not (self.media_key and name == "time")
        }
        return digest_of(kept)

    def values(self, media_folder: Path) -> Record:
        if self.media_key is None:
            return {
                name if name in AXES else key_for(name): math.nan if value is None else value
                for name, value in self.record.items()
            }
        return {"step": self.step, self.media_key: media_value(self.record, media_folder)}


def key_for(name: str) -> str:
    """W&B keeps names such as _step and _runtime for itself."""
    is_taken = name.removeprefix("logged/").startswith("_") or name in AXES
    return f"logged/{name}" if is_taken else name


def media_value(item: Record, folder: Path) -> Any:
    match item["kind"]:
        case "text":
            page = f'<meta charset="utf-8"><pre>{html.escape(item["text"])}</pre>'
            return wandb.Html(page, inject=False, data_is_not_path=True)
        case "image":
            return wandb.Image(str(folder / item["file"]))
        case "audio":
            return wandb.Audio(str(folder / item["file"]), sample_rate=item["sample_rate"])
        case "histogram":
            buckets: Any = (item["counts"], item["edges"] or [0])  # lists do as well as arrays
            return wandb.Histogram(np_histogram=buckets)
        case "scalar":
            return math.nan if item["value"] is None else item["value"]
    raise ValueError(f"its kind, {item['kind']!r}, is unknown")


class Entries:
    """A run's rows and items, merged by step."""

    def __init__(self, files: RunFiles) -> None:
        self._files = files
        self._rows = Tail(files.history)
        self._items = Tail(files.media_index)
        self._kinds: dict[str, str] = {}

    def read(self) -> Iterator[Entry]:
        """Those that have come since the last call."""
        # Until the logger has started, the index may be an earlier run's.
        if not self._files.history.exists():
            return iter(())
        return heapq.merge(self._read_rows(), self._read_items(), key=lambda entry: entry.step)

    def _read_rows(self) -> Iterator[Entry]:
        for row in self._rows.read():
            for name in row:
                self._kinds.setdefault(key_for(name), "metric")
            yield Entry(row)

    def _read_items(self) -> Iterator[Entry]:
        for item in self._items.read():
            key, kind = key_for(str(item.get("name"))), str(item.get("kind"))
            if len(key.encode()) > LONGEST_MEDIA_KEY:
                stem = key.encode()[: LONGEST_MEDIA_KEY - 21].decode(errors="ignore")
                key = f"{stem}-{digest_of(key)}"
            if "rank" in item:
                key += f"/rank-{item['rank']}"
            # A key shows values of one kind.
            if self._kinds.setdefault(key, kind) != kind:
                key += f"/{kind}"
            yield Entry(item, key)
