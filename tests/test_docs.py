"""The manual's examples run, its links lead somewhere, and it lists every flag."""

import argparse
import io
import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import tiny
from support.manual import PAGES, examples

from treadle import add_args
from treadle.cli.main import main, parse

COMMANDS = {
    command: name
    for name in PAGES
    for script in examples(name, "sh")
    for command in re.findall(r"(?m)(?:^|bin/)treadle (.*)", script.replace("\\\n", " "))
}
# The others' commands take minutes, or need a GPU, a terminal or a large model.
QUICK_PAGES = "README.md", "getting-started.md", "command-line.md"
SERVED = "server.md", "agent-apis.md"  # whose examples run among the server's tests


def write_adapter(folder):
    folder.mkdir(parents=True)
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    row, module = np.full((1, 576), 0.01, np.float32), "model.layers.0.self_attn.o_proj"
    tensors = {f"{module}.lora_A.weight": row, f"{module}.lora_B.weight": row.reshape(-1, 1)}
    save_file(tensors, folder / "adapter_model.safetensors")


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p, "python") and p not in SERVED])
def test_the_python_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("sql", "poems"):
        write_adapter(Path("loras", name))
    names = {}
    for example in examples(page, "python"):
        exec(example, names)
    names["llm"].close()
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_is_valid_and_a_quick_one_runs(command, monkeypatch, capsys):
    arguments = shlex.split(command.replace("MODEL", tiny.SMOL).partition(" < ")[0], comments=True)
    parse(arguments)
    if COMMANDS[command] in QUICK_PAGES and arguments[0] in ("generate", "info"):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"What is a loom?")))
        assert main(arguments) == 0
        assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8")
    ):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_every_load_flag_is_listed():
    add_args(parser := argparse.ArgumentParser("program", add_help=False))
    flags = set(re.findall(r"(?<=\s)--?[a-z][\w-]*", parser.format_help()))
    listed = set(re.findall(r"`(-[\w-]+)", PAGES["command-line.md"].read_text("utf-8")))
    assert {flag for flag in flags if "_" not in flag} <= listed
