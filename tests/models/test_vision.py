"""Vision towers, their image processors and the text side of images, judged by transformers."""

import json
import shutil
import subprocess
import sys
from functools import cache
from itertools import islice
from threading import Event

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from support import tiny
from support.families import breadth
from support.seeing import finished, logits_with_images, plan_of, rows_of
from support.vision import (
    VISION_FAMILIES,
    as_published,
    image_text,
    judged_with_images,
    photo,
    processed,
    tiny_vision_folder,
)

from treadle import TreadleError
from treadle.backends.reference.backend import ReferenceBackend
from treadle.weights.spans import Span

IMAGES = [photo(61, 37), photo(20, 45, seed=1)]
TOLERANCES = {"reference": 3e-4, "cpu": 5e-3, "cuda": 0.02}
# Gemma 4 does not scale its scores, so random weights make its attention magnify any rounding.
SHARP = {"gemma4 large": 20}
PROCESSORS = ["idefics3", "gemma3", "gemma4", "mistral3", "qwen3_vl"]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: tiny_vision_folder(name, tmp_path_factory.mktemp("vision")))


@pytest.fixture
def copy_of(folder_of, tmp_path):
    return lambda name: shutil.copytree(folder_of(name), tmp_path / "m")


def error_of(plan, name):
    """How far the logits of a prompt with two images are from transformers'."""
    prompt = f"<|im_start|>Look: {image_text(name)} and{image_text(name)}\nWhat differs?"
    expected_ids, expected = judged_with_images(name, prompt, IMAGES)
    ids, logits = logits_with_images(plan, name, prompt, IMAGES)
    assert ids == expected_ids
    return tiny.error(logits, expected)


@pytest.mark.parametrize(
    ("name", "device"),
    breadth(
        [*((name, "reference") for name in VISION_FAMILIES), ("qwen2_5_vl", "cpu")],
        [("gemma4 large", "cpu"), ("qwen3_vl", "cpu"), ("qwen2_5_vl", "cuda")],
    ),
)
def test_a_family_gives_the_ids_and_logits_of_transformers(folder_of, name, device):
    if device == "cuda":
        pytest.importorskip("triton")
    slack = 1 if device == "reference" else SHARP.get(name, 1)
    assert error_of(plan_of(folder_of(name), device), name) < TOLERANCES[device] * slack


@pytest.mark.parametrize("name", PROCESSORS)
def test_an_image_of_any_size_has_the_tokens_that_transformers_gives_it(folder_of, name):
    vision, token = plan_of(folder_of(name)).vision, VISION_FAMILIES[name].tokens[0]

    @settings(max_examples=25)
    @given(st.integers(4, 130), st.integers(4, 130))
    def check(width, height):
        parts = vision.layout(width, height).parts
        text = "".join(token * part if isinstance(part, int) else part for part in parts)
        assert [text] == processed(name, [photo(width, height)])[1]

    check()


@pytest.mark.parametrize("limit", [None, 1, 30])
@pytest.mark.parametrize("name", PROCESSORS)
def test_no_size_is_refused_or_passes_the_limit(folder_of, name, limit):
    plan = plan_of(folder_of(name), image_tokens=limit)
    processor = plan.tower.vision.processor
    side = processor.patch * processor.merge
    for size in (1, 1), (1, 9000), (9000, 1), (2, 3), (300, 200), (5000, 7):
        tokens, tiles = plan.vision.layout(*size).tokens, plan.vision.tiles(photo(*size))
        assert tokens == sum(tile.size for tile in tiles) // (3 * side**2)
        assert 0 < tokens // len(tiles) <= processor.tile_tokens
        assert tokens <= max(limit or 4096, processor.tile_tokens)


def test_qwen2_5_vl_as_it_was_published(copy_of):
    """Its settings were not nested, and its image processor's areas had names of their own."""
    folder = copy_of("qwen2_5_vl")
    config = json.loads((folder / "config.json").read_text())
    config = config.pop("text_config") | config
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope["rope_theta"]
    config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    (folder / "config.json").write_text(json.dumps(config))
    tiny.edit_json(folder / "preprocessor_config.json", size=None, min_pixels=256, max_pixels=2560)
    assert error_of(plan_of(folder), "qwen2_5_vl") < TOLERANCES["reference"]


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl_moe"])
def test_published_tensors_and_one_file_for_all_processors(copy_of, name):
    folder = as_published(name, copy_of(name))
    own = json.loads((older := folder / "preprocessor_config.json").read_text())
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": own}))
    older.unlink()
    assert error_of(plan_of(folder), name) < TOLERANCES["reference"]


@pytest.mark.parametrize("name", ["gemma4 large", "qwen3_vl"])
def test_text_gives_the_same_bits_as_without_a_tower(folder_of, name):
    tokens, plans = (
        tiny.some_tokens(9),
        (plan_of(folder_of(name), image_tokens=n) for n in (None, 0)),
    )
    np.testing.assert_array_equal(*(tiny.run_graph(p.graph, tokens, "reference") for p in plans))


def test_a_tower_is_not_read_until_it_is_needed(folder_of, monkeypatch):
    folder, names, read = folder_of("qwen3_vl"), set(), Span.read_runs
    monkeypatch.setattr(Span, "read_runs", lambda span, *a: names.add(span.name) or read(span, *a))
    plan = plan_of(folder)
    tiny.run_graph(plan.graph, [1], "reference")
    plan.vision.layout(640, 480)
    assert names and not any("visual" in name for name in names)
    plan.vision.load()
    assert any("visual" in name for name in names)


@pytest.mark.exhaustive
def test_text_needs_no_pillow_and_images_no_torch(folder_of):
    script = """
import sys, treadle
from treadle.load.plan import LoadPlan
from treadle.options import LoadOptions
vision = LoadPlan(sys.argv[1], LoadOptions(device="cpu")).vision
assert "PIL" not in sys.modules
from PIL import Image
list(vision.encode(vision.tiles(Image.new("RGB", (9, 9)))))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, folder_of("qwen2_5_vl")], check=True)


def test_encoding_comes_in_pieces_and_can_be_dropped_between_them(folder_of):
    vision = plan_of(folder_of("qwen2_5_vl"), "cpu", image_tokens=200).vision
    expected, large = rows_of(vision, IMAGES[0]), vision.tiles(photo(130, 100))
    assert len(list(vision.encode(large))) > 5
    list(islice(vision.encode(large), 3))
    np.testing.assert_array_equal(rows_of(vision, IMAGES[0]), expected)
    vision.close()
    with pytest.raises(TreadleError, match="closed"):
        vision.load()


def test_encoding_yields_while_the_host_lays_out_patches(folder_of, monkeypatch):
    vision, may_go_on = plan_of(folder_of("gemma3")).vision, Event()
    expected, concatenate = rows_of(vision, IMAGES[0]), np.concatenate

    def held_up(*arguments, **keywords):
        assert may_go_on.wait(60)
        return concatenate(*arguments, **keywords)

    monkeypatch.setattr(np, "concatenate", held_up)
    pieces = vision.encode(vision.tiles(IMAGES[0]))
    assert len(list(islice(pieces, 5))) == 5
    may_go_on.set()
    np.testing.assert_array_equal(finished(pieces), expected)


def test_a_tower_is_quantized_with_its_model(folder_of):
    exact, rounded = (plan_of(folder_of("idefics3"), quant=quant).vision for quant in (None, "q4"))
    assert 1e-4 < tiny.error(*(rows_of(each, IMAGES[0]) for each in (rounded, exact))) < 0.03
    assert exact.identity != rounded.identity


def test_another_tower_or_limit_has_another_identity(folder_of, copy_of):
    tensors = load_file(file := copy_of("mistral3") / "model.safetensors")
    name = next(name for name in tensors if "linear_2" in name)
    save_file(tensors | {name: -tensors[name]}, file)
    same, *others = (
        plan_of(path, image_tokens=limit).vision.identity
        for path, limit in [(folder_of("mistral3"), None), (file, None), (folder_of("mistral3"), 9)]
    )
    assert same == plan_of(folder_of("mistral3")).vision.identity and same not in others


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("idefics3", {"patch_size": 0}, "patch_size"),
        ("idefics3", {"image_size": 12}, "image_size"),
        ("qwen3_vl", {"deepstack_visual_indexes": [1, 7]}, "deepstack_visual_indexes"),
    ],
)
def test_a_model_whose_tower_has_bad_settings_takes_text(copy_of, name, change, cause):
    file = copy_of(name) / "config.json"
    tiny.edit_json(file, vision_config=json.loads(file.read_text())["vision_config"] | change)
    plan = plan_of(file.parent)
    assert plan.vision is None and cause in plan.vision_status
    assert np.isfinite(tiny.run_graph(plan.graph, [1], "reference")).all()


@pytest.mark.parametrize("name", breadth(["qwen3_vl"], PROCESSORS))
def test_any_setting_of_a_tower_works_or_is_refused(copy_of, name):
    file = copy_of(name) / "config.json"
    own = json.loads(file.read_text())["vision_config"]
    names = [*own, "resample", "longest_edge", "merge_size", "mrope_section", "image_token_id"]

    @settings(max_examples=20)
    @given(
        st.sampled_from(names), st.sampled_from([None, 0, 1, 3, -1, 2**30, 0.5, "x", [], [1], {}])
    )
    def check(setting, value):
        tiny.edit_json(file, vision_config=own | {setting: value})
        if vision := plan_of(file.parent).vision:
            try:
                vision.load()
            except TreadleError:
                return
            assert len(rows_of(vision, IMAGES[1])) == vision.layout(*IMAGES[1].size).tokens

    check()


def test_a_missing_or_left_over_tensor_is_named_at_the_first_image(copy_of):
    tensors = load_file(file := copy_of("idefics3") / "model.safetensors")
    save_file(tensors | {"model.connector.gain": np.ones(1, "f4")}, file)
    with pytest.raises(TreadleError, match=r"no place for connector\.gain"):
        plan_of(file).vision.load()
    save_file({name: each for name, each in tensors.items() if "connector" not in name}, file)
    with pytest.raises(TreadleError, match=r"lack the tensor projector\.linear_1"):
        plan_of(file).vision.load()


def test_a_tower_that_a_gpu_has_no_room_for_runs_on_the_cpu(folder_of, monkeypatch, caplog):
    vision = plan_of(folder_of("qwen2_5_vl")).vision
    monkeypatch.setattr(ReferenceBackend, "is_gpu", True)
    monkeypatch.setattr(ReferenceBackend, "free_memory", staticmethod(lambda gpu: 1000))
    on_cpu = plan_of(folder_of("qwen2_5_vl"), "cpu").vision
    np.testing.assert_array_equal(rows_of(vision, IMAGES[0]), rows_of(on_cpu, IMAGES[0]))
    assert "runs on the CPU" in caplog.text


def test_a_step_can_hold_an_image_whose_tokens_attend_to_each_other(folder_of):
    for name, rows in ("gemma4 large", 70), ("gemma4", 8):
        assert plan_of(folder_of(name), chunk_size=8).resources.rows == rows


def test_a_tower_that_does_not_fit_is_refused_until_it_does(folder_of, monkeypatch):
    vision = plan_of(folder_of("idefics3")).vision
    with monkeypatch.context() as patch, pytest.raises(TreadleError, match="--image-tokens"):
        patch.setattr(ReferenceBackend, "free_memory", staticmethod(lambda gpu: 1000))
        vision.load()
    assert len(rows_of(vision, IMAGES[0])) == vision.layout(*IMAGES[0].size).tokens
