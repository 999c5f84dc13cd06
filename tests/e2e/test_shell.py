"""The man page, and completion in a real interactive bash."""

import re
import shlex
import subprocess

import pytest

from harness import DSHOST, ROOT, dshost, environment, wait_until


def test_the_man_page_names_every_command_and_flag_and_no_setting_that_is_gone():
    command = ["groff", "-man", "-ww", "-Tascii", "-P-cbou", ROOT / "packaging/man/dshost.1"]
    page = subprocess.run(command, capture_output=True, text=True, check=True)
    assert page.stderr == ""
    synopsis = page.stdout.split("DESCRIPTION")[0]
    general = dshost("help").stdout

    def commands(text):
        return set(re.findall(r"^ +dshost \[?([a-z|]+)", text, re.MULTILINE))

    def flags(text):
        return set(re.findall(r"--[a-z][-a-z]*(?:\.[-a-z]+)?", text))

    assert commands(synopsis) == commands(general) > {"fit", "ckpt"}
    assert flags(general.split("Settings:")[0]) - {"--model"} <= flags(page.stdout)
    others = "".join(dshost("help", topic).stdout for topic in ("ckpt", "status", "runs"))
    assert flags(page.stdout) <= flags(general + others)


@pytest.mark.parametrize(
    ("typed", "completed"),
    [
        ("plug", "plugins "),
        ("--plugin ear", "--plugin early-stop "),
        ("--plugin=ear", "--plugin=early-stop "),
        ("--plugin ckpt --ckpt.moni", "--plugin ckpt --ckpt.monitor "),
        ("--precision=b", "--precision=bf16 "),
        ("--recompute=f", "--recompute=false "),
        ("--seed=1 fash", "--seed=1 fashion_mnist "),
        ("fashion_mnist --model.arch c", "fashion_mnist --model.arch cnn "),
        ("--config my", r"--config my\ settings.yaml "),
        ("--config=my", r"--config=my\ settings.yaml "),
    ],
)
def test_tab_completes(tmp_path, typed, completed):
    (tmp_path / "my settings.yaml").touch()
    (tmp_path / "rc").write_text(f"""
        source /usr/share/bash-completion/bash_completion
        source {shlex.quote(str(ROOT / "packaging/completion/dshost.bash"))}
        PATH={shlex.quote(str(DSHOST.parent))}:$PATH
        unset HISTFILE
        bind -x '"\\C-t": printf %s "$READLINE_LINE" >line; exit'
        touch ready
    """)
    command = ["script", "--quiet", "--command", "bash --rcfile rc -i", "/dev/null"]
    env = environment(TERM="xterm")
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdin=subprocess.PIPE) as terminal:
        wait_until((tmp_path / "ready").exists)
        terminal.stdin.write(f"dshost {typed}\t\x14".encode())
        terminal.stdin.flush()
        terminal.wait(60)
    assert (tmp_path / "line").read_text() == f"dshost {completed}"
