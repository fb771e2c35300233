"""Writes `projector_specimens`: llama.cpp's GGUF and mmproj files of tiny random vision models.

Each has transformers' logits beside it. Run it as `freeze_ggufs.py` is run.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from freeze_ggufs import run_converter
from support import vision

_SMALL = {"hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 2}
_SMALL |= {"num_key_value_heads": 1}
# By family, changes to the tower. The converter records no size of windows.
_TOWERS = {name: {"out_hidden_size": 32} for name in vision.VISION_FAMILIES if "qwen" in name}
_TOWERS["qwen2_5_vl"] |= {"window_size": 112}
_TOWERS["mistral3"] = {"num_hidden_layers": 3}  # or it knows no `linear_2`


def freeze(name, specimen):
    model = vision.new_vision_model(name, _TOWERS.get(name, {}), **_SMALL)
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.to(torch.bfloat16))
    if name == "idefics3":
        model.config.text_config.architectures = ["VLlama3ForCausalLM"]
    specimen.mkdir(parents=True)
    with TemporaryDirectory() as scratch:
        folder = vision.as_published(name, vision.tiny_vision_folder(name, Path(scratch), model))
        run_converter(folder, specimen / "m.gguf", *["--no-mtp"] * (name == "qwen3_5"))
        run_converter(folder, specimen / "mmproj-m.gguf", "--mmproj")
    _, logits = vision.judged_with_images(name, *vision.specimen_prompt(name), model)
    np.save(specimen / "logits.npy", logits[-4:])


if __name__ == "__main__":
    for name in sys.argv[1:] or vision.VISION_FAMILIES.keys() - {"smolvlm"}:
        if not (specimen := vision.PROJECTOR_SPECIMENS / name.replace(" ", "-")).exists():
            freeze(name, specimen)
