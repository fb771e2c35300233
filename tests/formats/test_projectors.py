"""GGUF models and mmproj files, as llama.cpp's converter wrote them, against transformers."""

import gc
import shutil
import weakref
from dataclasses import replace

import gguf
import numpy as np
import pytest
from support import tiny
from support.seeing import logits_with_images, plan_of
from support.vision import PROJECTOR_SPECIMENS, VISION_FAMILIES, specimen_prompt

from treadle import TreadleError
from treadle.formats import open_checkpoint
from treadle.formats.file_selection import choose_projector
from treadle.measure.facts import model_facts

NAMES = sorted(VISION_FAMILIES.keys() - {"smolvlm"})
LIMITS = {"gemma4": 70, "qwen": 40}  # of the tiny image processors, which the files do not record


def specimen(name):
    return PROJECTOR_SPECIMENS / name.replace(" ", "-")


def error_of(name, path, **options):
    limit = next((limit for start, limit in LIMITS.items() if name.startswith(start)), None)
    plan = plan_of(path, image_tokens=limit, **options)
    _, logits = logits_with_images(plan, name, *specimen_prompt(name))
    return tiny.error(logits[-4:], np.load(specimen(name) / "logits.npy"))


def rewritten(source, path, settings=(), rename=lambda name: name):
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(path, "clip")
    own = {
        name: each.contents() for name, each in reader.fields.items() if name.startswith("clip.")
    }
    for name, value in (own | dict(settings)).items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for each in reader.tensors:
        writer.add_tensor(rename(each.name), gguf.dequantize(each.data, each.tensor_type))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("name", NAMES)
def test_a_gguf_with_its_projector_matches_transformers(name):
    assert error_of(name, specimen(name)) < 3e-4


def test_an_early_file_with_its_mlps_names_swapped(tmp_path):
    def swapped(name):
        return name.replace("_up", "_down") if "_up" in name else name.replace("_down", "_up")

    early = rewritten(specimen("gemma3") / "mmproj-m.gguf", tmp_path / "p.gguf", rename=swapped)
    assert error_of("gemma3", specimen("gemma3"), mmproj=early) < 3e-4


def test_a_model_finds_its_own_projector_among_others(tmp_path):
    (folder := tmp_path / "Q8_0").mkdir()
    model = shutil.copy(specimen("qwen3_vl") / "m.gguf", folder / "loom-Q8_0.gguf")
    shutil.copy(specimen("gemma3") / "mmproj-m.gguf", tmp_path / "mmproj-loom-f16.gguf")
    shutil.copy(specimen("qwen3_vl_moe") / "mmproj-m.gguf", tmp_path / "mmproj-a-loom-f16.gguf")
    shutil.copy(specimen("qwen3_vl") / "mmproj-m.gguf", tmp_path / "mmproj-F32.gguf")
    (tmp_path / "loom.mmproj-bf16.gguf").write_bytes(b"GGUF")
    assert model_facts(plan_of(model))["vision_tower"] == "qwen3_vl, in mmproj-F32.gguf"


@pytest.mark.parametrize(
    "names",
    [
        ["mmproj-F16.gguf", "mmproj-F32.gguf", "mmproj-Q8_0.gguf"],
        ["mmproj-loom-4b-f16.gguf", "mmproj-model-f16.gguf", "mmproj-loom-12b-f16.gguf"],
        ["loom-4b.mmproj-Q8_0.gguf", "mmproj-loom-4b-abliterated-f16.gguf"],
    ],
)
def test_a_repositorys_projector_is_chosen_by_its_name(names):
    assert choose_projector("loom-4b-Q4_K_M.gguf", sorted(names)) == names[:1]


def test_closing_lets_go_of_the_projectors_file():
    plan = plan_of(specimen("idefics3"))
    vision, file = plan.vision, weakref.ref(plan.tower.checkpoint.stored[0].file)
    del plan
    vision.load()
    vision.close()
    gc.collect()
    assert not file()


def test_without_its_projector_a_model_takes_text_and_says_how_to_get_images(tmp_path):
    plan = plan_of(shutil.copy(specimen("gemma3") / "m.gguf", tmp_path))
    assert plan.vision is None and "--mmproj" in plan.vision_status


def test_the_vocabulary_gives_the_image_token_or_tells_a_text_model_of_the_same_shape():
    model, projector = open_checkpoint(specimen("idefics3")), specimen("idefics3") / "mmproj-m.gguf"
    seeing, blind = (
        replace(model, vocabulary=model.vocabulary | {"tokenizer.ggml.tokens": ["a", last]})
        for last in ("<image>", "b")
    )
    assert plan_of(seeing, mmproj=projector).vision.token_id == 1
    with pytest.raises(TreadleError, match="no token <image>"):
        plan_of(blind, mmproj=projector)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"clip.projector_type": "mlp"}, "of the type 'mlp'"),
        ({"clip.projector_type": "gemma3"}, "another model's"),
        ({"clip.vision.projection_dim": 64}, "another model's"),
        ({"clip.vision.block_count": None}, "missing or malformed"),
        ({"clip.vision.n_wa_pattern": "x"}, "missing or malformed"),
        ({"clip.vision.patch_size": 0}, "patch_size"),
    ],
)
def test_a_named_projector_that_is_of_no_use_is_refused(tmp_path, settings, cause):
    folder = specimen("qwen2_5_vl")
    with pytest.raises(TreadleError, match=cause):
        plan_of(folder, mmproj=rewritten(folder / "mmproj-m.gguf", tmp_path / "p.gguf", settings))
