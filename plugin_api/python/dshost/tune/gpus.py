"""Which GPUs this process may use, and which of them have their memory free."""

import os
import subprocess

from dshost.tune.errors import SearchError, UsageError

QUERY = [
    "nvidia-smi",
    "--query-gpu=index,uuid,memory.free,memory.total",
    "--format=csv,noheader,nounits",
]


def free_shares() -> dict[tuple[str, str], float]:
    """By index and UUID."""
    try:
        # In a session of its own, so that a Ctrl-C stops the search and does not fail it.
        result = subprocess.run(
            QUERY, capture_output=True, text=True, timeout=60, check=True, start_new_session=True
        )
    except FileNotFoundError:
        raise UsageError("trials on GPUs need nvidia-smi, which is not on PATH") from None
    except subprocess.SubprocessError as error:
        said = f"{getattr(error, 'stdout', '') or ''}{getattr(error, 'stderr', '') or ''}".strip()
        raise SearchError(f"nvidia-smi failed: {said or error}") from None
    shares = {}
    for line in result.stdout.splitlines():
        fields = [field.strip() for field in line.split(",")]
        if len(fields) == 4:
            index, uuid, free, total = fields
            # GPUs that share the host's memory answer [N/A].
            is_known = free.isdigit() and total.isdigit() and int(total) > 0
            shares[index, uuid] = int(free) / int(total) if is_known else 1.0
    return shares


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES would name them. Indices may differ between CUDA and nvidia-smi."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return [uuid for _, uuid in free_shares()]
    names = [name.strip() for name in listed.split(",")]
    return [name for name in names if name.isdigit() or name.startswith(("GPU-", "MIG-"))]


def with_free_memory(names: list[str], share: float) -> list[str]:
    """A GPU that nvidia-smi does not list, such as a MIG instance, counts as free."""
    if share == 0 or not names:
        return names
    busy = [gpu for gpu, free in free_shares().items() if free < share]
    return [
        name
        for name in names
        if not any(name == index or uuid.startswith(name) for index, uuid in busy)
    ]
