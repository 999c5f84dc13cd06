"""Today's C headers keep every promise of the frozen ones, and the check would notice if not."""

import re
import shutil

import pytest

from abi_facts import FIXED_WIDTH, Headers
from harness import ROOT

CURRENT = ROOT / "plugin_api" / "include"
FROZEN = ROOT / "tests" / "abi" / "v1.0" / "include"


@pytest.fixture(scope="module")
def frozen():
    return Headers(FROZEN)


@pytest.fixture(scope="module")
def current():
    return Headers(CURRENT)


def edited(directory, *edits):
    shutil.copytree(FROZEN, directory / "include")
    for header, old, new in edits:
        path = directory / "include" / "dshost" / header
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
    return Headers(directory / "include")


def test_no_header_field_constant_or_id_has_changed(current, frozen):
    assert current.breaks(frozen) == {}
    assert [h for h in FROZEN.rglob("*.h") if not (CURRENT / h.relative_to(FROZEN)).exists()] == []


def test_whatever_is_added_comes_with_a_minor_version_and_its_frozen_copy(current):
    """Or an older host would load a plugin that needs the addition."""
    minor = current.facts["growing DSH_ABI_MINOR"]
    assert current.facts == Headers(FROZEN.parents[1] / f"v1.{minor}" / "include").facts


def test_every_struct_begins_with_a_size_that_reaches_its_last_field(current):
    fixed = [struct for struct, fields in current.structs.items() if fields[0] != "size"]
    assert sorted(fixed) == ["dsh_manifest_header", "dsh_number"]
    assert current.missized() == []


def test_fields_have_fixed_widths_and_never_hold_a_struct_that_may_grow(current):
    plain = {*FIXED_WIDTH, "void", "char", "double", "const", "struct", "dsh_number"}
    for fact, text in current.facts.items():
        if fact.startswith("type of "):
            assert set(re.findall(r"\b\w+\b(?! \*)", text)) <= plain, fact


def test_every_name_in_the_frozen_headers_is_among_the_facts(frozen):
    text = "".join(header.read_text() for header in FROZEN.rglob("*.h"))
    code = re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)
    covered = {fact.split()[-1] for fact in frozen.facts} | {"dsh_manifest_note"}
    assert set(re.findall(r"\b(?:dsh|DSH)_\w+", code)) <= covered
    assert set(re.findall(r"struct (\w+) \{", code)) == set(frozen.structs)


def test_growth_is_allowed(tmp_path, frozen):
    grown = edited(
        tmp_path,
        ("plugin.h", "ABI_MINOR 0", "ABI_MINOR 1"),
        ("run.h", "} dsh_progress;", "double eta; } dsh_progress;"),
        ("run.h", "(dsh_progress, planned_steps)", "(dsh_progress, eta)"),
        ("run.h", "DSH_PREDICT = 3", "DSH_PREDICT = 3, DSH_SERVE = 4"),
        ("run.h", "uint32_t requests", "uint32_t bits"),
        ("schedule.h", "} dsh_schedule;", "double forgotten; } dsh_schedule;"),
    )
    assert grown.breaks(frozen) == {}
    assert grown.missized() == ["dsh_schedule"]


# Each edit is in a place of its own, so that one compilation shows them all.
BREAKS = {
    "offset of dsh_run.rank": ("run.h", "rank;\n  int32_t world_size", "world_size;\nint32_t rank"),
    "type of dsh_event.batch": ("callback.h", "int64_t batch;", "double batch;"),
    "size of dsh_slice.offset": ("strategy.h", "int64_t offset;", "int32_t offset;"),
    "type of dsh_update.decay": ("optimizer.h", "int32_t decay;", ""),
    "place of dsh_split.samples": ("data.h", "int64_t samples;", "int32_t gap; int64_t samples;"),
    "type of dsh_schedule.rate": ("schedule.h", "double* rate", "float* rate"),
    "offset of dsh_group.rank": ("group.h", "int32_t rank;", "_Alignas(8) int32_t rank;"),
    "size of dsh_number": ("model.h", "} dsh_number;", "double more; } dsh_number;"),
    "growing DSH_RESTORE_SIZE": ("replica.h", "(dsh_restore, is_lost)", "(dsh_restore, folder)"),
    "constant DSH_ARRAY_U8": ("media.h", "DSH_ARRAY_U8 = 2", "DSH_ARRAY_U8 = 3"),
    "macro DSH_CLUSTER": ("cluster.h", "cluster/1", "cluster/2"),
    "function dsh_mix": ("data.h", "bits >> 31", "bits >> 32"),
}


def test_whatever_is_reordered_retyped_removed_or_renumbered_is_noticed(tmp_path, frozen):
    assert set(edited(tmp_path, *BREAKS.values()).breaks(frozen)) >= set(BREAKS)
