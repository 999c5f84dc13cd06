"""The manual's links lead somewhere, and something tests each of its examples."""

import os
import re
from pathlib import Path

import pytest

from harness import ROOT
from manual import NEEDS, blocks_of, follow, tokens_of

SOURCES = [
    path.relative_to(ROOT)
    for folder in ("core", "docs", "host", "packaging", "plugin_api", "plugins", "tests")
    for path in (ROOT / folder).rglob("*")
    if path.is_file()
    and not re.search(r"/tests/abi/v\d|/\.|__pycache__", f"/{path.relative_to(ROOT)}")
] + [Path(name) for name in ("README.md", "CHANGELOG.md", "dev", "CMakeLists.txt")]
PAGES = [path for path in SOURCES if path.suffix == ".md"]
# Installing changes the machine, so test_packages.py and test_wheel.py do it in a clean root.
LESSONS = [
    page
    for page in map(str, PAGES)
    if re.fullmatch(r"README.md|docs/tutorial.md|docs/guides/(?!install.md).*", page)
]


def inline_tokens(page):
    return [child for token in tokens_of(page) for child in token.children or []]


def anchors_of(page):
    """As GitHub makes them."""
    tokens = tokens_of(page)
    titles = [tokens[i + 1] for i, token in enumerate(tokens) if token.type == "heading_open"]
    texts = ("".join(child.content for child in title.children) for title in titles)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = ROOT / page.parent / path if path else ROOT / page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def links_of(page):
    links = (token.attrs.get("href") or token.attrs.get("src") for token in inline_tokens(page))
    return [link for link in links if link and "://" not in link]


def test_every_link_and_anchor_resolves():
    links = [(page, link) for page in PAGES for link in links_of(page)]
    assert len(links) > 200
    assert [f"{page}: {link}" for page, link in links if not leads_somewhere(link, page)] == []


def test_the_index_lists_every_page():
    listed = {os.path.normpath(f"docs/{link}") for link in links_of("docs/README.md")}
    pages = {str(page) for page in PAGES if page.parts[0] == "docs"}
    assert pages - listed == {"docs/README.md"}


def test_the_pages_that_source_files_name_exist():
    named = [
        (source, link)
        for source in SOURCES
        if source.suffix != ".md"
        for link in re.findall(
            r"docs/[a-z/-]+\.md(?:#[\w-]+)?", (ROOT / source).read_text("latin1")
        )
    ]
    assert len(named) > 20
    assert [f"{file}: {link}" for file, link in named if not leads_somewhere(link, Path())] == []


def is_tested(block, page):
    if "needs" in block.tags:
        return block.tags["needs"] in NEEDS
    if "from" in block.tags:
        source = (ROOT / block.tags["from"]).read_text()
        return all(line.strip() in source for line in block.text.splitlines())
    tests = ROOT / "tests/e2e"
    if "test" in block.tags:
        test = (tests / block.tags["test"]).read_text()
        return "used_by(__file__" in test and f'"{page}"' in test
    if block.file:
        stem = Path(block.file).stem
        return any(stem in other.text for other in blocks_of(page) if other != block)
    callers = (test.read_text() for test in tests.glob("test_*.py"))
    return block.is_command and any(re.search(rf'follow\(\s*"{page}"', text) for text in callers)


def test_every_block_of_the_tutorial_and_the_guides_is_tested_or_says_why_not():
    blocks = [(block, page) for page in LESSONS for block in blocks_of(page)]
    assert [block.place for block, page in blocks if not is_tested(block, page)] == []
    assert sum("needs" in block.tags for block, _ in blocks) < len(blocks) / 6


PAGE = """
```yaml
# a.yaml
loss: 0.25
```
```sh
mkdir inner && cd inner
export WORD=kept
```
```sh needs=gpu
false
```
```console status=3
$ cat ../a.yaml
...
loss: 0.31
$ echo "it is $WORD"; exit 3
it ... kept
```
"""


def test_a_page_is_followed_as_in_one_terminal(tmp_path):
    (tmp_path / "page.md").write_text(PAGE)
    assert follow(tmp_path / "page.md", tmp_path) == "# a.yaml\nloss: 0.25\nit is kept\n"


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("loss: 0.31", "loss: 1.31"), ("...\nloss", "loss"), (" status=3", ""), (" needs=gpu", "")],
)
def test_a_page_that_is_wrong_fails(tmp_path, right, wrong):
    (tmp_path / "page.md").write_text(PAGE.replace(right, wrong))
    with pytest.raises(AssertionError):
        follow(tmp_path / "page.md", tmp_path)
