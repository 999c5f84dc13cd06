"""The manual's examples are all tested, and manual.py, which tests them, can fail."""

import pytest

from manual import follow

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
