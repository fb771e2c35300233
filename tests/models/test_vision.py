"""Vision towers and the text side of images, judged by transformers."""

import pytest
from support import tiny
from support.families import breadth
from support.seeing import logits_with_images
from support.vision import (
    IMAGE_TOKEN,
    VISION_FAMILIES,
    image_text,
    judged_with_images,
    photo,
    tiny_vision_folder,
    vision_tokenizer,
)

from treadle.load.plan import LoadPlan
from treadle.options import LoadOptions

IMAGES = [photo(61, 37), photo(20, 45, seed=1)]
TOLERANCES = {"reference": 3e-4, "cpu": 5e-3}


def prompt_of(name):
    return f"<|im_start|>Look: {image_text(name)} and{image_text(name)}\nWhat differs?"


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    return lambda name: (
        root / name if (root / name).exists() else tiny_vision_folder(name, root / name)
    )


def plan_of(path, device="reference", **options):
    return LoadPlan(path, LoadOptions(device=device, threads=2, **options))


@pytest.mark.parametrize(
    ("name", "device"),
    breadth(
        [*((name, "reference") for name in VISION_FAMILIES), ("qwen2_5_vl", "cpu")],
        [(name, "cpu") for name in VISION_FAMILIES],
    ),
)
def test_a_family_gives_the_ids_and_logits_of_transformers(folder_of, name, device):
    expected_ids, expected = judged_with_images(name, prompt_of(name), IMAGES)
    plan = plan_of(folder_of(name), device)
    ids, logits = logits_with_images(
        plan, vision_tokenizer(name), prompt_of(name), IMAGES, IMAGE_TOKEN
    )
    assert ids == expected_ids
    assert tiny.error(logits, expected) < TOLERANCES[device]
