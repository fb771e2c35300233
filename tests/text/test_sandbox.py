"""Templates, grammars and tokenizers that would take too much time, memory or stack."""

import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from unittest.mock import Mock

import psutil
import pytest
import tokenizers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers

from treadle import TreadleError
from treadle.errors import HostError
from treadle.sandbox import fork_server
from treadle.sandbox.limits import Limits, is_cancelled
from treadle.text import grammar
from treadle.text.chat import rendering
from treadle.text.chat.fitting import fit
from treadle.text.chat.history import History
from treadle.text.chat.templates import ChatTemplates
from treadle.text.chat.tools.forcing import call_grammar
from treadle.text.chat.tools.formats import QWEN_XML
from treadle.text.grammar import Grammars
from treadle.text.tokenizers.from_folder import tokenizer_from_folder

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
# Translating it from GBNF takes minutes.
CHAIN = "".join(f'r{n} ::= "x" r{n + 1} | "y"\n' for n in range(20_000))
SLOW_GRAMMAR = f'root ::= r0\n{CHAIN}r20000 ::= "z"'
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the memory")


def sandboxes(parent=None):
    """The processes below this one that are still running."""
    found = set()
    for child in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.Error):
            if "treadle.sandbox.child" in child.cmdline():
                found.add(child)
    return found


def wait_until(condition):
    for _ in range(5000):
        if condition():
            return
        time.sleep(0.02)
    pytest.fail("it never came to that")


@pytest.fixture
def limit(monkeypatch):
    """Sets the limits of the processes that start from now on."""
    rendering.close_idle()
    yield lambda **limits: monkeypatch.setattr(fork_server, "LIMITS", Limits(**limits))
    rendering.close_idle()


@pytest.fixture
def grammars(ours):
    with closing(Grammars(ours["spm/model"])) as grammars:
        yield grammars


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (ENDLESS, "more than 0.5 s"),
        ("{{ 9 ** (9 ** 9) }}", "does not compile .*more than 0.5 s"),
        pytest.param("{{ 'x' * size }}", "memory", marks=linux_only),
        pytest.param("{{ 'x'.center(size) }}", "memory", marks=linux_only),
        ("{{ 'x' * (size // 1000) }}", "wrote 4000000 characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ raise_exception('x' * (size // 1000)) }}", r"\(x{1000}\)"),
    ],
)
def test_a_template_past_a_limit_is_refused_and_the_next_one_works(limit, source, cause):
    limit(seconds=0.5)
    with pytest.raises(TreadleError, match=cause):
        rendering.render(source, {"size": 4 * 10**9})
    assert rendering.render("{{ size }}", {"size": 3}) == "3"


def test_a_slow_template_holds_up_no_other_and_stops_when_cancelled(limit):
    limit(seconds=1000)
    before, gave_up = sandboxes(), threading.Event()

    def slow():
        is_cancelled.set(gave_up.is_set)
        return rendering.render(ENDLESS, {})

    with ThreadPoolExecutor() as pool:
        endless = pool.submit(slow)
        wait_until(lambda: any(each.nice() >= 10 for each in sandboxes() - before))
        assert rendering.render("{{ 1 + 1 }}", {}) == "2"
        gave_up.set()
        with pytest.raises(TreadleError, match="cancelled"):
            endless.result()
    assert len(sandboxes() - before) == 2  # the fork server, and the one that is idle
    rendering.close_idle()
    assert not sandboxes() - before


@pytest.mark.parametrize("forks", [True, False], ids=["forked", "as on Windows"])
def test_processes_that_were_killed_are_replaced(limit, monkeypatch, forks):
    monkeypatch.setattr(fork_server, "_CAN_FORK", forks)
    before = sandboxes()
    for number in range(2):
        assert rendering.render("{{ n }}", {"n": number}) == str(number)
        for each in sandboxes() - before:
            each.kill()
            wait_until(lambda each=each: not is_alive(each))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_sandboxes_end_with_a_program_that_is_killed():
    script = (
        "from treadle.sandbox import fork_server, limits; from treadle.text.chat import rendering;"
        f"fork_server.LIMITS = limits.Limits(seconds=1000); rendering.render({ENDLESS!r}, {{}})"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as program:
        wait_until(lambda: len(sandboxes(program.pid)) == 2)
        orphans = sandboxes(program.pid)
        program.kill()
    wait_until(lambda: not any(map(is_alive, orphans)))


def test_a_forked_program_has_sandboxes_of_its_own():
    script = """
import os
from treadle.text.chat.rendering import close_idle, render
render("", {})
child = os.fork()
assert all(render("{{ n }}", {"n": child + n}) == str(child + n) for n in range(300))
close_idle()
assert not child or os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=100)


def test_a_programs_own_settings_for_sockets_and_signals_do_no_harm():
    script = f"""
import signal, socket
from treadle.sandbox import fork_server, limits
from treadle.text.chat.rendering import render
socket.setdefaulttimeout(9)
signal.signal(signal.SIGCHLD, signal.SIG_IGN), signal.signal(signal.SIGPROF, signal.SIG_IGN)
fork_server.LIMITS = limits.Limits(seconds=0.2)
render({ENDLESS!r}, {{}})
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=100)
    assert b"more than 0.2 s" in ended.stderr


def chained_schema(count):
    types = {
        f"t{n}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/t{n + 1}"}}}
        for n in range(count)
    }
    return json.dumps({"$defs": types | {f"t{count}": {}}, "$ref": "#/$defs/t0"})


@linux_only
@pytest.mark.parametrize(
    ("kind", "source", "limits", "cause"),
    [
        ("grammar", SLOW_GRAMMAR, {"seconds": 0.5}, "more than 0.5 s"),
        ("regex", r"\W" * 100_000, {"memory": 10**8}, "more than 0.1 GB"),
        ("json_schema", chained_schema(10_000), {"memory": 10**7}, "nests too deeply"),
    ],
    ids=["time", "memory", "stack"],
)
def test_a_grammar_past_a_limit_is_refused_and_harms_no_other(
    limit, grammars, kind, source, limits, cause
):
    limit(**limits)
    other = grammars.start("regex", "ab")
    with pytest.raises(TreadleError, match=f"the {kind} cannot be used .*{cause}"):
        grammars.start(kind, source)
    assert not other.state.result().may_end
    assert grammars.start("regex", "a?").state.result().may_end


@linux_only
def test_a_long_chain_of_references_compiles(grammars):
    assert any(grammars.start("json_schema", chained_schema(500)).state.result().mask)


def test_a_reply_outlives_its_sandbox(ours, grammars):
    before, matcher = sandboxes(), grammars.start("regex", "the weaver")
    for token in ours["spm/model"].encode("the weaver", continues=True):
        assert not matcher.state.result().is_complete
        for each in sandboxes() - before:
            each.send_signal(signal.SIGKILL)
            wait_until(lambda each=each: not is_alive(each))
        matcher.push(token)
    assert matcher.state.result().is_complete


def test_only_a_few_grammars_keep_a_process_and_closing_ends_all(grammars):
    before, threads = sandboxes(), set(threading.enumerate())
    for length in range(20):
        grammars.start("regex", "a" * length).close()
    wait_until(lambda: len(sandboxes() - before) <= 11)  # the server, eight grammars and spares
    left = sandboxes() - before
    grammars.close()
    wait_until(lambda: not any(map(is_alive, left)))
    assert not set(threading.enumerate()) - threads


def test_grammars_that_wait_in_numbers_keep_no_process_each(ours, grammars, monkeypatch):
    monkeypatch.setattr(grammar, "_MAX_KEPT", 2)
    before, matchers = sandboxes(), [grammars.start("regex", f"e|{n}") for n in range(12)]
    assert len(sandboxes() - before) == 3
    matchers[-1].push(*ours["spm/model"].encode("e", continues=True))
    assert matchers[-1].state.result().is_complete


def test_a_process_that_cannot_start_is_not_taken_for_a_template_without_tools(limit, monkeypatch):
    chat, hello = (
        ChatTemplates("{{ tools }}{{ messages }}", None, {}),
        [{"role": "user", "content": "Hi"}],
    )
    tools = [{"type": "function", "function": {"name": "f"}}]
    history = History.of(chat, hello, tools, {})
    with monkeypatch.context() as patch, pytest.raises(HostError, match="cannot start"):
        patch.setattr(subprocess, "Popen", Mock(side_effect=BlockingIOError))
        fit(history, History.render)
    assert fit(history, History.render) == history.render()


def test_tools_whose_grammar_would_be_vast_are_refused():
    definitions = {"unused": {"description": "x" * 100_000}}
    parameters = {"$defs": definitions, "properties": {f"p{n}": {} for n in range(50_000)}}
    with pytest.raises(TreadleError, match="more than 1000000 characters"):
        call_grammar(QWEN_XML, {"tool": parameters}, {}, is_parallel=False)


@pytest.mark.parametrize(
    ("part", "rule", "cause"),
    [
        ("pre_tokenizer", pre_tokenizers.Split(Regex("a" * 30_000), "isolated"), "20000 char"),
        ("normalizer", normalizers.Sequence([normalizers.Replace("a", "aaaa")] * 20), "as long"),
        ("decoder", decoders.Sequence([decoders.Replace(Regex("a?"), "a")] * 20), "as long"),
    ],
)
@pytest.mark.parametrize("spelling", ["Regex", r"\u0052egex"])
def test_a_tokenizer_with_vast_rules_is_refused(tmp_path, part, rule, cause, spelling):
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    setattr(pipeline, part, rule)
    (tmp_path / "tokenizer.json").write_text(pipeline.to_str().replace("Regex", spelling))
    with pytest.raises(TreadleError, match=cause):
        tokenizer_from_folder(tmp_path)
