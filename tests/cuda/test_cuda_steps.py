"""How steps reach the GPU: their buckets, the step ahead, and the warm-up."""

import os
import random
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
from support import heads, tiny
from support.cases import attention, floats
from support.families import model_of

from treadle import LLM, Sampling
from treadle.backends import Resources, ScheduledChunk, backend_for
from treadle.backends.batch import sampled_by
from treadle.backends.cuda.buckets import all_shapes, shape_of
from treadle.backends.sampler import SampleSpec
from treadle.graph import ops
from treadle.util.files import CACHE_VARIABLE

pytest.importorskip("triton")
from treadle.backends.cuda.batch import DeviceBatch
from treadle.backends.cuda.device import current_device

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture(autouse=True)
def empty_autotune_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))


@pytest.fixture
def uploads(monkeypatch):
    """Each batch that has gone to the GPU."""
    batches, upload = [], DeviceBatch.upload

    def watched(self, chunks, shape):
        batches.append(chunks)
        upload(self, chunks, shape)

    monkeypatch.setattr(DeviceBatch, "upload", watched)
    return batches


@pytest.mark.parametrize(("rows", "outputs"), [(4096, 64), (1, 1), (100, 5), (700, 700), (48, 20)])
def test_every_batch_fits_one_of_the_shapes_with_little_to_spare(rows, outputs):
    resources, rng = Resources([0, 0], 64, rows, outputs, 1), random.Random(0)
    shapes = all_shapes(resources)
    for _ in range(300):
        count = rng.randint(1, outputs)
        longest = rng.choice([1, 1, 1 + int((rows - count) * rng.random() ** 3)])
        wanted = rng.randint(0, min(longest, outputs - count + 1))
        batch = [ScheduledChunk([0], 0, [], 1)] * (count - 1)
        shape = shape_of([*batch, ScheduledChunk([0] * longest, 0, [], wanted)], resources)
        assert shape in shapes
        assert (tokens := count - 1 + longest) <= shape.rows <= min(rows, 2 * tokens, tokens + 127)
        assert max(count, count - 1 + wanted) <= shape.outputs <= outputs
        assert shape.is_decode == (longest == wanted == 1)


def test_default_settings_have_few_shapes_to_capture():
    shapes = all_shapes(Resources([0, 0], 64, 4096, 64, 1))
    assert sum(shape.rows <= 512 for shape in shapes) == 25


def test_the_step_ahead_serves_any_of_its_chunks_and_no_others(uploads):
    graph = ops.Embed(tiny.stored(floats(32, 32))) + ops.InputRows(32)
    graph += ops.Embed(tiny.stored(floats(300, 32, seed=1)), "positions")
    resources = Resources([0, 0], 300, 4, 4, 1)
    ours, reference = (backend_for(device)(graph, resources) for device in ("cuda", "reference"))

    def chunk(token, position, **fields):
        return ScheduledChunk([token], 5, [[], []], 1, rope_positions=[position], **fields)

    def is_launched_anew(batch):
        positions = [own.rope_positions[0] + 1 for own in batch]
        ours.following = [chunk(sampled_by(n), own) for n, own in enumerate(positions)]
        uploads.clear()
        tokens = ours.sample(batch, [SampleSpec(32)] * len(batch))
        assert tokens == reference.step(batch).argmax(1).tolist()
        batch[:] = map(chunk, tokens, positions)
        return len(uploads) > 1

    batch = [chunk(n, 10 * n) for n in range(4)]
    assert is_launched_anew(batch)
    assert not is_launched_anew(batch)
    for some in slice(None, 0, -1), slice(1, None):
        batch = batch[some]
        assert not is_launched_anew(batch)
    for change in {"rope_positions": [99]}, {"input_rows": 9 * floats(1, 32)}, {"tokens": [31]}:
        batch[0] = batch[0]._replace(**change)
        assert is_launched_anew(batch)
    assert is_launched_anew([batch[0]] * 2)


def test_decode_launches_each_step_once_and_before_the_last_is_read(tmp_path, uploads):
    model_of("lfm2", num_hidden_layers=2).save_pretrained(tmp_path)
    replies = []
    for device in "cuda", "reference":
        with LLM(tmp_path, device=device, chunk_size=64, length=200, max_batch=2) as llm:
            replies.append(llm.generate([5] * 62, Sampling(temperature=0), max_tokens=4).tokens)
    assert replies[0] == replies[1]
    assert sum(len(chunk.tokens) for [chunk] in uploads) == 65
    launched = [(chunk.start, chunk.tokens[0] < 0) for [chunk] in uploads]
    assert launched[-3:] == [(62, True), (63, True), (64, True)]


def test_the_warm_up_changes_no_page_and_no_state():
    graph = ops.TokenShift(attention(2, 1, 16))
    backend = backend_for("cuda")(graph, Resources([1, 1], 3, 4, 2, 1, states=2))
    backend.write_pages(0, [0], page := backend.random_page(0, np.random.default_rng(0))[None])
    backend.write_state(1, state := floats(len(backend.read_state(1))))
    backend._runner._model.pool = backend._runner._device.capture = MagicMock()
    backend._runner.warmup()
    assert backend.read_state(2).any()  # the spare one
    np.testing.assert_array_equal(backend.read_pages(0, [0]), page)
    np.testing.assert_array_equal([backend.read_state(n) for n in (0, 1)], [0 * state, state])


def test_a_dry_run_visits_every_config_once_and_leaves_the_choice_to_a_real_one():
    device, runs = current_device(), []
    configs = {name: lambda rows, name=name: runs.append((name, rows)) for name in "ab"}
    with device.dry_run() as needed:
        config = device.autotune("work", configs, 8, lambda config, _: config is configs["a"])
        config(8), config(8)
    assert runs == [("a", 8), ("b", 8)]
    assert needed.untuned == {("work", 8)}
    assert not device.cached_result("work")
    config(7)
    assert (device.cached_result("work"), runs[-1]) == ("b", ("b", 7))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["llama", "draft head", "draft model"])
def test_after_the_warm_up_a_mixed_step_is_one_graph_and_nothing_compiles(kind, tmp_path):
    """The first has grammars, the second experts and the delta rule, and the third a window."""
    given = {}
    if kind == "draft head":
        given = {"model": str(heads.saved_with_mtp(model_of("qwen3_next"), tmp_path))}
    elif kind == "draft model":
        model_of("qwen2").save_pretrained(tmp_path)
        given = dict.fromkeys(["model", "draft"], str(tmp_path))
    script = f"import gpu_steps; print(*gpu_steps.step_counts(requests=40, **{given}))"
    command, environment = [sys.executable, "-c", script], os.environ | {"TRITON_INTERPRET": "0"}
    printed = subprocess.check_output(command, cwd=BENCHMARKS, env=environment)
    mixed_steps, *counts = map(int, printed.split())
    assert mixed_steps > 10
    assert counts == [0, 1, 0, 0, 0]
