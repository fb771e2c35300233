"""Sessions: which model they belong to, where they are saved, and threads that share one."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import changes, tiny

from treadle import LLM, Sampling, TreadleError
from treadle.measure.plot import plot_divergences
from treadle.weights.spans import Span

PROMPT = tiny.some_tokens(40)


def load(folder):
    return LLM(folder, device="cpu", threads=1, prefix_cache=0, draft=None)


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with load(tiny_folder) as llm:
        yield llm


@pytest.fixture(scope="module")
def other_weights(tiny_folder):
    return changes.late_change(tiny_folder / "model.safetensors")


@pytest.fixture(scope="module")
def other(tiny_folder, other_weights, tmp_path_factory):
    """A model with the same start to each tensor."""
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("other") / "model")
    (folder / "model.safetensors").write_bytes(other_weights)
    with load(folder) as llm:
        yield llm


@pytest.fixture
def saved(llm, tmp_path):
    llm.session().feed(PROMPT).save(path := tmp_path / "session")
    return path


def assert_goes_on_rightly(llm, path):
    session = llm.session(path)
    assert session.tokens == PROMPT
    np.testing.assert_array_equal(session.logits, llm.session().feed(PROMPT).logits)
    expected = llm.session().feed([*PROMPT, 1]).logits
    np.testing.assert_array_equal(session.feed([1]).logits, expected)


def test_a_model_that_differs_late_in_its_tensors_is_refused(other, saved):
    with pytest.raises(TreadleError, match="another model"):
        other.session(saved)


def test_the_same_bytes_of_another_type_are_another_model(folder, tmp_path):
    path = folder / "model.safetensors"
    save_file({name: each.astype("f2") for name, each in load_file(path).items()}, path)
    with LLM(folder, device="reference") as llm:
        llm.session().save(tmp_path / "session")
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = content[8:end].replace(b'"F16"', b'"BF16"')
    path.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])
    with LLM(folder, device="reference") as llm, pytest.raises(TreadleError, match="another model"):
        llm.session(tmp_path / "session")


def test_only_the_tokens_of_version_1_are_trusted(other, saved):
    with safe_open(saved, "numpy") as file:
        metadata = file.metadata() | {"version": "1"}
    del metadata["weights"]
    save_file(load_file(saved), saved, metadata)
    assert_goes_on_rightly(other, saved)


def test_a_model_is_hashed_once_and_not_at_load(folder, saved, monkeypatch):
    with load(folder) as llm:
        sizes, read = [], Span.read
        monkeypatch.setattr(Span, "read", lambda s, a, b: sizes.append(b - a) or read(s, a, b))
        for _ in range(2):
            llm.session(saved).save(saved)
    assert sum(sizes) == sum(t.nbytes for t in load_file(folder / "model.safetensors").values())


@pytest.mark.parametrize("change", changes.OF_THE_NAME)
def test_a_model_keeps_its_identity_when_its_file_goes(
    folder, llm, other, other_weights, saved, change, rows_run
):
    with load(folder) as loaded:
        change(folder / "model.safetensors", other_weights)
        rows_run.clear()
        loaded.session(saved).save(saved)
    assert llm.session(saved).logits.size and not rows_run
    with pytest.raises(TreadleError, match="another model"):
        other.session(saved)


@pytest.mark.parametrize("change", changes.IN_PLACE)
def test_a_model_whose_file_was_overwritten_saves_and_opens_tokens(
    folder, llm, other, other_weights, tmp_path, change
):
    other.session().feed(PROMPT).save(theirs := tmp_path / "theirs")
    with load(folder) as loaded:
        change(folder / "model.safetensors", other_weights)
        loaded.session().feed(PROMPT).save(ours := tmp_path / "ours")
        for reader, path in (loaded, theirs), (loaded, ours), (llm, ours), (other, ours):
            assert_goes_on_rightly(reader, path)


def test_closing_lets_go_of_the_files(folder):
    def is_open():
        return any(each.path.startswith(str(folder)) for each in psutil.Process().open_files())

    with load(folder) as llm:
        session = llm.session().feed(PROMPT)
        assert is_open()
    assert not is_open() and session.tokens == PROMPT


def test_threads_take_turns_and_lose_nothing(llm, tmp_path):
    session = llm.session().feed([0])

    def work(number):
        made = []
        for _ in range(5):
            session.feed([number] * 3)
            made += [number] * 3 + session.generate(
                Sampling(temperature=1, seed=1), max_tokens=2
            ).tokens
            session.save(path := tmp_path / str(number))
            for copy in session.fork(), llm.session(path):
                np.testing.assert_array_equal(copy.logits, llm.session().feed(copy.tokens).logits)
            assert session.logits.shape == (tiny.SETTINGS["vocab_size"],)
        return made

    with ThreadPoolExecutor(4) as pool:
        added = [token for made in pool.map(work, range(1, 5)) for token in made]
    assert sorted(session.tokens) == sorted([0, *added])
    np.testing.assert_array_equal(session.logits, llm.session().feed(session.tokens).logits)


def test_a_stream_left_open_holds_up_no_other_thread(llm, tmp_path):
    session = llm.session().feed(PROMPT)
    stream = session.stream(max_tokens=200)
    expected = [*PROMPT, next(stream).token]
    with ThreadPoolExecutor(1) as pool:
        assert "still generating" in str(pool.submit(session.feed, [1]).exception(60))
        assert pool.submit(session.fork).result(60).tokens == expected
        pool.submit(session.save, tmp_path / "session").result(60)
        pool.submit(stream.close).result(60)
    assert llm.session(tmp_path / "session").tokens == expected
    assert session.feed([1]).tokens == [*expected, 1]


@pytest.mark.skipif(sys.platform == "win32", reason="links and modes differ there")
@pytest.mark.parametrize("mode", [None, 0o600, 0o664, 0o444])
@pytest.mark.parametrize("kind", ["session", "plot"])
def test_saving_follows_a_link_and_keeps_the_permissions(llm, tmp_path, kind, mode):
    (target := tmp_path / "elsewhere" / "file").parent.mkdir()
    (link := tmp_path / "link.svg").symlink_to("elsewhere/file")
    if mode:
        target.touch()
        target.chmod(mode)
    if kind == "session":
        llm.session().feed(PROMPT).save(link)
        assert llm.session(target).tokens == PROMPT
    else:
        plot_divergences([{"stored_bytes": 1, "kl": 1, "model": "m"}], "reference", link)
        assert "<svg" in target.read_text()
    assert link.is_symlink() and list(target.parent.iterdir()) == [target]
    assert mode in (None, target.stat().st_mode & 0o777)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such files")
def test_what_is_no_plain_file_is_not_replaced(llm, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    for name in "pipe", "loop":
        with pytest.raises(TreadleError, match="cannot write"):
            llm.session().save(tmp_path / name)
    assert (tmp_path / "pipe").is_fifo() and (tmp_path / "loop").is_symlink()
