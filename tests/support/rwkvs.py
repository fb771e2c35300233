"""Seeded RWKV models in which every tensor matters, in each of the forms that people have."""

import importlib
import json
import os
import re
import struct
from unittest.mock import patch

import gguf
import numpy as np
import torch
from safetensors.torch import save_file

# "5" has one decay for each head and no gate; "5.1" adds the gate.
VERSIONS = ["4", "5", "5.1", "5.2", "6", "7"]
RANKS = {"w": 32, "a": 32, "v": 16, "g": 64}


def checkpoint(version, width=64, layers=3, head=16, vocabulary=203, ranks=RANKS):
    """Named and shaped as the authors save it."""
    torch.manual_seed(0)
    tensors, heads, hidden = {}, width // head, 4 * width

    def normal(name, *shape, mean=0.0, size=0.5):
        tensors[name] = torch.randn(shape) * size + mean

    def matrix(name, rows, columns):
        normal(f"{name}.weight", rows, columns, size=columns**-0.5)

    def norm(name):
        normal(f"{name}.weight", width, mean=1, size=0.2)
        normal(f"{name}.bias", width, size=0.2)

    def shares(module, roles):
        prefix = {"6": "time_maa_", "7": "x_"}.get(version, "time_mix_")
        tensors.update({f"{module}.{prefix}{role}": torch.rand(1, 1, width) for role in roles})

    def low_rank(name, rank, count=1):
        normal(f"{name}1", width, count * rank, size=width**-0.5)
        normal(f"{name}2", *[count][: count - 1], rank, width, size=rank**-0.5 / count)

    normal("emb.weight", vocabulary, width)
    norm("blocks.0.ln0")
    for index in range(layers):
        att, ffn = f"blocks.{index}.att", f"blocks.{index}.ffn"
        norm(f"blocks.{index}.ln1"), norm(f"blocks.{index}.ln2")
        is_gated = version in ("5.1", "5.2", "6")
        for name in ("receptance", "key", "value", "output", *["gate"] * is_gated):
            matrix(f"{att}.{name}", width, width)
        shares(att, {"6": "xwkvrg", "7": "rwkvag"}.get(version, "kvr" + "g" * is_gated))
        if version != "4":
            norm(f"{att}.ln_x")
        if version == "7":
            for role, rank in ranks.items():
                low_rank(f"{att}.{role}", rank)
            for name in ("w0", "a0", "v0", "k_k", "k_a"):
                normal(f"{att}.{name}", 1, 1, width)
            normal(f"{att}.r_k", heads, head)
        else:
            shape = {"4": [width], "5": [heads], "5.1": [heads]}.get(version, [heads, head])
            normal(f"{att}.time_{'faaaa' if shape[1:] else 'first'}", *shape)
            normal(
                f"{att}.time_decay", *[1, 1, width] if version == "6" else shape, mean=-2, size=1
            )
        if version == "6":
            low_rank(f"{att}.time_maa_w", 32, 5), low_rank(f"{att}.time_decay_w", 64)
        shares(ffn, "k" if version == "7" else "kr")
        matrix(f"{ffn}.key", hidden, width), matrix(f"{ffn}.value", width, hidden)
        if version != "7":
            matrix(f"{ffn}.receptance", width, width)
    norm("ln_out"), matrix("head", vocabulary, width)
    return tensors


def write_pth(path, tensors):
    torch.save(tensors, path)
    return path


def judged(path, version, tokens):
    """Every token's logits, from the authors' package."""
    switches = {"RWKV_JIT_ON": "0", "RWKV_CUDA_ON": "0", "RWKV_V7_ON": str(int(version == "7"))}
    with patch.dict(os.environ, switches):
        package = importlib.reload(importlib.import_module("rwkv.model"))
        model = package.RWKV(str(path.with_suffix("")), "cpu fp32")
        return model.forward(tokens, None, full_output=True)[0].numpy()


def _folder_name(name):
    """As transformers and the authors' own folders have it."""
    name = re.sub(r"time_mix_(.)$", lambda m: "time_mix_" + _ROLES[m[1]], name)
    parts = {"emb": "embeddings", "ln0": "pre_ln", "att": "attention", "ffn": "feed_forward"}
    name = ".".join(parts.get(part, part) for part in name.split("."))
    return name if name == "head.weight" else f"rwkv.{name}"


_ROLES = {role[0]: role for role in ("key", "value", "receptance", "gate")}
_FLA_PARTS = {
    **{"emb": "embeddings", "blocks": "layers", "att": "attn", "ln_x": "g_norm", "head": "lm_head"},
    **{"ln0": "pre_norm", "ln1": "attn_norm", "ln2": "ffn_norm", "ln_out": "norm"},
}


def _as_fla(name, tensor):
    name = re.sub(r"att\.(r|k|v|o)(eceptance|ey|alue|utput)", r"att.\1_proj", name)
    if adapter := re.fullmatch(r"(.*\.[wavg])(\d)", name):
        part = {"0": "2.bias", "1": "0.weight", "2": "2.weight"}[adapter[2]]
        name, tensor = f"{adapter[1]}_lora.lora.{part}", tensor.squeeze().t().contiguous()
    name = ".".join(_FLA_PARTS.get(part, part) for part in name.split("."))
    return name if name.startswith("lm_head") else f"model.{name}", tensor


def write_folder(folder, version, tensors):
    """Version 7 as flash-linear-attention names it; the older ones in `pytorch_model.bin`."""
    folder.mkdir()
    model_type = "rwkv" + version[0].replace("4", "")
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    if version == "7":
        save_file(dict(map(_as_fla, tensors, tensors.values())), folder / "model.safetensors")
    else:
        torch.save({_folder_name(n): t for n, t in tensors.items()}, folder / "pytorch_model.bin")
    return folder


def write_gguf(path, version, tensors, head=16, extra=lambda writer: None):
    """Version 6 or 7, laid out as llama.cpp's converter does."""
    writer = gguf.GGUFWriter(path, f"rwkv{version}")
    writer.add_wkv_head_size(head)
    writer.add_layer_norm_eps(1e-5)
    writer.add_rescale_every_n_layers(period := 2 if version == "6" else 0)
    extra(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[f"RWKV{version}"], 9)
    prefix, roles = ("time_maa_", "wkvrg") if version == "6" else ("x_", "rwkvag")
    for name, tensor in tensors.items():
        layer = int(name.split(".")[1]) if name.startswith("blocks") else 0
        theirs = _folder_name(name)
        if version == "7":
            theirs = theirs.replace("rwkv.", "model.").replace("blocks", "layers")
            theirs = theirs.replace("layers.0.pre_ln", "pre_ln")
        if re.search(rf"att\.{prefix}[{roles}]$", name):
            if name.endswith("g"):
                fused = torch.stack([tensors[name[:-1] + role] for role in roles])
                writer.add_tensor(f"blk.{layer}.time_mix_lerp_fused.weight", fused.numpy())
            continue
        if re.search(r"att\.\w+[12]$", name):
            tensor = tensor.mT
        if period and name.endswith(("output.weight", "ffn.value.weight")):
            tensor = tensor / 2 ** (layer // period)
        theirs = names.get_name(theirs, (".weight", ".bias"))
        tensor = tensor.flatten() if name.endswith("r_k") else tensor.squeeze()
        suffix = "" if theirs.endswith((".weight", ".bias")) else ".weight"
        writer.add_tensor(theirs + suffix, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_bin(path, tensors, file_version=101, type_id=0):
    """Version 4 as rwkv.cpp stores it, in float32 whatever the type id says."""
    layers = sum(name.endswith("ln1.weight") for name in tensors)
    header = 0x67676D66, file_version, *tensors["emb.weight"].shape, layers, type_id
    records = [struct.pack("<6I", *header)]
    for name, tensor in tensors.items():
        values = tensor.squeeze().numpy()
        values = -np.exp(values) if name.endswith("time_decay") else values
        numbers = values.ndim, len(name), type_id, *values.shape[::-1]
        records += struct.pack(f"<{len(numbers)}I", *numbers), name.encode(), values.tobytes()
    path.write_bytes(b"".join(records))
    return path
