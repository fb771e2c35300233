"""Writes `head_specimens`: random draft heads for models of `gguf_specimens`, with their GGUFs.

Run it with llama.cpp's source and its `gguf-py` on PYTHONPATH, and the path of `libllama.so` as its
argument. That library gives the logits of the EAGLE-3 heads, which transformers lacks.
"""

import ctypes
import json
import shutil
import sys
from ctypes import byref, c_float, c_int32, c_size_t, c_void_p
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from freeze_ggufs import convert
from safetensors.torch import load_file, save_file
from support import heads, tiny
from support.families import GGUF_SPECIMENS, config_of, model_of
from support.heads import HEAD_SPECIMENS
from transformers import Gemma4AssistantConfig, Gemma4AssistantForCausalLM


def freeze_mtp(name, scratch):
    folder, model = HEAD_SPECIMENS / name, shutil.copytree(GGUF_SPECIMENS / name, scratch / "model")
    tensors = load_file(model / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    layer = heads.random_mtp(config, tensors)
    save_file(layer, folder / "mtp.safetensors")
    save_file(tensors | layer, model / "model.safetensors")
    changes = {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}
    if name == "deepseek_v3":  # the converter keeps this layout's MTP layer only under GLM's name
        changes["architectures"] = ["Glm4MoeLiteForCausalLM"]
    tiny.edit_json(model / "config.json", **changes)
    if name == "qwen3_5_text":  # first, as the converter remembers --mtp
        convert(model, folder / "whole.gguf")
    convert(model, folder / "mtp-m.gguf", "--mtp")


def freeze_assistant(name, scratch):
    folder, text = (
        HEAD_SPECIMENS / name,
        json.loads((GGUF_SPECIMENS / name / "config.json").read_text()),
    )
    text |= {"hidden_size": 12, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text |= {"num_kv_shared_layers": 0, "use_double_wide_mlp": False, "architectures": None}
    config = Gemma4AssistantConfig(text_config=text, backbone_hidden_size=16)
    tiny.randomized(Gemma4AssistantForCausalLM(config)).to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    convert(folder, folder / "mtp-m.gguf")


def freeze_eagle(name, scratch):
    folder, settings = (
        HEAD_SPECIMENS / name,
        {"hidden_size": 16, "intermediate_size": 24, "head_dim": 8},
    )
    model_of("llama", **settings, num_hidden_layers=8).to(torch.bfloat16).save_pretrained(scratch)
    convert(scratch, heads.EAGLE_MODEL)
    layer = config_of("llama", **settings, num_hidden_layers=1).to_diff_dict()
    own, taps = {"draft_vocab_size": 64}, [2, 4, 5] if name == "eagle3" else [0, 3, 7]
    tensors = heads.random_eagle(layer | own, seed=len(name))
    if name == "eagle3":  # as its authors publish it
        config = layer | own | {"architectures": ["LlamaForCausalLMEagle3"]}
        torch.save(tensors, folder / "pytorch_model.bin")
    else:  # as the speculators library does, with both of the optional norms
        config = own | {"architectures": ["Eagle3Speculator"], "transformer_layer_config": layer}
        config["eagle_aux_hidden_state_layer_ids"] = taps
        config |= {"norm_before_residual": True, "norm_before_fc": True}
        tensors = {name.replace("midlayer", "layers.0"): each for name, each in tensors.items()}
        tensors["input_norm.weight"] = heads.random_like(torch.empty(48))
        save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    convert(folder, folder / "m.gguf", "--target-model-dir", scratch)
    np.save(folder / "logits.npy", eagle_logits(heads.EAGLE_MODEL, folder / "m.gguf", taps))


class _Params(ctypes.Structure):
    _fields_ = [("opaque", ctypes.c_int64 * 64)]


class _Rows(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("rows", c_size_t), ("width", c_size_t)]


def _call(name, result, *arguments):
    function = getattr(ctypes.CDLL(sys.argv[1]), f"llama_{name}")
    function.restype = result
    value = function(*arguments)
    return c_void_p(value) if result is c_void_p else value


def _context(path):
    model = _call(
        "model_load_from_file", c_void_p, bytes(path), _call("model_default_params", _Params)
    )
    return _call("init_from_model", c_void_p, model, _call("context_default_params", _Params))


def _process(context, start, tokens=None, rows=None):
    """Decode tokens, with any rows beside them; or encode rows alone."""
    batch = _call("batch_ext_init", c_void_p, context)
    for index in range(len(tokens or rows)):
        row = None if rows is None else _Rows(rows[index].ctypes.data, 1, rows.shape[1])
        if tokens:
            _call("batch_ext_add_token", c_int32, batch, 0, tokens[index])
        if row and tokens:
            _call("batch_ext_set_embd_token", None, batch, index, row)
        elif row:
            _call("batch_ext_add_embd", c_int32, batch, 0, row)
        _call("batch_ext_set_pos", None, batch, index, byref(c_int32(start + index)))
        _call("batch_ext_set_output_logits", None, batch, index, True)
    assert _call("process", c_int32, context, 1 if tokens else 0, batch) == 0


def _result(name, shape, *arguments):
    return np.ctypeslib.as_array(_call(name, ctypes.POINTER(c_float), *arguments), shape).copy()


def eagle_logits(model_file, head_file, layers):
    """The head's logits after the prompt and the model's next token, and after each wrong draft."""
    model, head, count = _context(model_file), _context(head_file), len(heads.PROMPT)
    for layer in layers:
        _call("set_embeddings_layer_inp", None, model, layer, True)
    _process(model, 0, heads.PROMPT)
    taps = [_result("get_embeddings_layer_inp", (count, 16), model, layer) for layer in layers]
    token = int(_result("get_logits_ith", (203,), model, -1).argmax())

    _call("set_embeddings_nextn", None, head, True, True)
    _process(head, 0, rows=np.hstack(taps))
    features = _result("get_embeddings_nextn", (count, 16), head)
    _process(head, 0, [*heads.PROMPT, token], np.vstack([0 * features[:1], features]))
    logits = [_result("get_logits_ith", (203,), head, -1)]
    for slot in range(count + 1, count + heads.DEPTH):
        _process(head, slot, [heads.WRONG], _result("get_embeddings_nextn_ith", (1, 16), head, -1))
        logits.append(_result("get_logits_ith", (203,), head, -1))
    return np.array(logits)


if __name__ == "__main__":
    kinds = {freeze_mtp: heads.MTP, freeze_assistant: heads.ASSISTANTS, freeze_eagle: heads.EAGLES}
    for freeze, names in kinds.items():
        for name in [name for name in names if not (HEAD_SPECIMENS / name).exists()]:
            (HEAD_SPECIMENS / name).mkdir(parents=True)
            torch.manual_seed(0)
            with TemporaryDirectory() as scratch:
                freeze(name, Path(scratch))
