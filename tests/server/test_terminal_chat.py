import io
import json
import os
import signal
import subprocess
import sys

import pytest

from treadle import Sampling
from treadle.cli.main import main


@pytest.fixture
def chat(model_folder, capsys, monkeypatch, tmp_path):
    def chat(lines, *flags):
        monkeypatch.chdir(tmp_path)
        content = "\r\n".join(lines).encode("utf-8-sig")  # as Notepad saves it
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        assert main(["chat", "-m", str(model_folder), "--device", "cpu", *map(str, flags)]) == 0
        return capsys.readouterr()

    return chat


def user(text):
    return {"role": "user", "content": text}


def test_commands(chat, llm, tmp_path):
    def answered(messages, seed):
        text = llm.chat(messages, Sampling(seed=seed), max_tokens=4).text
        return [*messages, {"role": "assistant", "content": text}]

    (tmp_path / "taken").write_text("mine")
    lines = ["/retry", "Old", "/clear", "Hi", "/retry", "", "More", "/save taken", "/save my chat"]
    flags = ["--system", "Be brief.", "--seed", 1, "--max-tokens", 4]
    output = chat([*lines, "/what", "/quit", "Unread"], *flags)
    expected = answered([{"role": "system", "content": "Be brief."}, user("Hi")], seed=2)
    expected = answered([*expected, user("More")], seed=2)
    assert json.loads((tmp_path / "my chat").read_text("utf-8")) == expected
    assert output.out.endswith(f"{expected[2]['content']}\n{expected[4]['content']}\n")
    assert all(note in output.err for note in ("nothing to retry", "cannot save", "commands are"))
    assert (tmp_path / "taken").read_text() == "mine"


def test_old_turns_give_way_and_a_message_that_cannot_fit_is_refused(chat):
    lines = ["1" * 20, "2" * 20, "3" * 200, "4" * 20]
    output = chat(lines, "--length", 80, "--max-tokens", 8, "--regex", "ok")
    first, second, refusal, notice, last = output.err.splitlines()
    assert output.out == "ok\n" * 3 and all("tokens/s" in each for each in (first, second, last))
    assert "too long" in refusal and "oldest turns are dropped: 2" in notice


def test_control_codes_are_shown_and_not_obeyed(chat):
    assert chat(["Hi"], "--regex", r"\x1b\]0;a\x07\u009b\tb").out == "\\x1b]0;a\\x07\\x9b\tb\n"


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="it needs a terminal")
def test_in_a_terminal_ctrl_c_stops_the_reply_and_lines_can_be_recalled(model_folder, tmp_path):
    def wait_for(text):
        seen = b""
        while text not in seen:
            seen += os.read(keyboard, 1)

    def enter(keys):
        wait_for(b"\x1b[?2004h")  # the prompt turns bracketed paste on
        os.write(keyboard, keys)

    keyboard, terminal = os.openpty()
    command = [
        sys.executable,
        "-m",
        "treadle",
        "chat",
        "-m",
        model_folder,
        "--regex",
        "(ab){30000}",
    ]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, **streams) as process:
        os.close(terminal)
        try:
            for keys in (b"Hllo\x1b[D\x1b[D\x1b[De\r", b"\x1b[A again\r"):
                enter(keys)
                wait_for(b"abab")
                process.send_signal(signal.SIGINT)
            enter(b"/save\r")
            enter(b"\x04")
            assert process.wait(100) == 0
        finally:
            process.kill()
            os.close(keyboard)
    contents = [message["content"] for message in json.loads((tmp_path / "chat.json").read_text())]
    assert contents[::2] == ["Hello", "Hello again"] and contents[1].startswith("ab")
