"""Random layers as EXL3, EXL2, GPTQ, AWQ, FP8 and MXFP4 checkpoints store them.

Each function gives a layer's tensors by suffix, with weights that keep the size of their inputs.
As a script, it writes checkpoints to time into the folder that it is given.
"""

import json
import sys
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from treadle import read_matrix
from treadle.measure.synthetic import SHAPES


def words(rng, *shape):
    return rng.integers(-(2**31), 2**31, shape, np.int32)


def halves(rng, size, *shape):
    return (rng.uniform(0.5, 1.5, shape) * size).astype(np.float16)


def padded(length, multiple):
    return length + -length % multiple


def exl3(rng, outputs, inputs, bits=4, codebook="mul1"):
    n, k = padded(outputs, 128), padded(inputs, 128)
    markers = {"mul1": 0x83DCD12D, "mcg": 0xCBAC1FED}
    signs = rng.choice([-1, 1], k + n).astype(np.float16)
    return {
        ".trellis": words(rng, k // 16, n // 16, int(8 * bits)).view(np.int16),
        ".suh": halves(rng, inputs**-0.5, k) * signs[:k],
        ".svh": halves(rng, 1, n) * signs[k:] * (np.arange(n) < outputs),
    } | {
        f".{c}": np.array(m, np.uint32).view(np.int32) for c, m in markers.items() if c == codebook
    }


def exl3_table(rng, rows, width, bits=5):
    rings = padded(width, 256) // 256
    records = words(rng, rows, rings, 1 + 16 * bits).astype(np.int16)
    records[..., 0] = halves(rng, 0.1, rows, rings).view(np.int16)
    signs = rng.choice([-1, 1], (rings, 256)).astype(np.float16)
    return {".trellis": records.reshape(rows, -1), ".signs": signs}


def exl2(rng, outputs, inputs, mix=((0.25, 5, 32), (1, 4, 64))):
    """`mix` has the share of the inputs up to which each width and group size is used."""
    n, groups, done, row = padded(outputs, 32), [], 0, 0
    for share, bits, size in mix:
        while done < share * inputs:
            groups.append((bits, row))
            length = min(size, inputs - done)
            done, row = done + length, row + length * bits // 32
    widths = np.array(groups)[:, 0]
    return {
        ".q_weight": words(rng, row, n),
        ".q_groups": np.array(groups, np.int16).ravel(),
        ".q_scale": words(rng, len(groups), n // 8),
        ".q_scale_max": halves(rng, 7 / 2.0**widths / inputs**0.5, len(groups)),
        # Layers with one input have the same order.
        ".q_invperm": np.random.default_rng(inputs).permutation(inputs).astype(np.int32),
    }


def gptq(rng, outputs, inputs, bits=4, size=32, is_ordered=True, is_symmetric=False):
    count, membership = -(-inputs // size), np.arange(inputs, dtype=np.int32) // size
    zeros = words(rng, count, outputs * bits // 32)
    return {
        ".qweight": words(rng, inputs * bits // 32, outputs),
        ".qzeros": np.full_like(zeros, 0x77777777) if is_symmetric else zeros,
        ".scales": halves(rng, 2.5 / 2**bits / inputs**0.5, count, outputs),
        ".g_idx": np.random.default_rng(inputs).permutation(membership)
        if is_ordered
        else membership,
    }


def awq(rng, outputs, inputs, size=32):
    return {
        ".qweight": words(rng, inputs, outputs // 8),
        ".qzeros": words(rng, inputs // size, outputs // 8),
        ".scales": halves(rng, 0.15 / inputs**0.5, inputs // size, outputs),
    }


def fp8(rng, outputs, inputs, scales="blocks"):
    values = (100 * rng.standard_normal((outputs, inputs), np.float32)).clip(-448, 448)
    shape = {"blocks": (-(-outputs // 128), -(-inputs // 128)), "rows": (outputs, 1), "one": ()}
    scale = np.array(rng.uniform(0.5, 1.5, shape[scales]) / 100 / inputs**0.5, np.float32)
    suffix = ".weight_scale_inv" if scales == "blocks" else ".weight_scale"
    return {".weight": values.astype(ml_dtypes.float8_e4m3fn), suffix: scale, ".input_scale": scale}


def mxfp4(rng, outputs, inputs):
    exponent = 125 - inputs.bit_length() // 2
    return {
        ".weight_packed": words(rng, outputs, inputs // 8).view(np.uint8),
        ".weight_scale": rng.integers(exponent, exponent + 2, (outputs, inputs // 32), np.uint8),
    }


def named(prefix, layer):
    return {prefix + suffix: tensor for suffix, tensor in layer.items()}


def matrix(folder, make, outputs, inputs, **options):
    path = folder / f"{make.__name__} {outputs} {inputs} {options}.safetensors"
    save_file(named("layer", make(np.random.default_rng(0), outputs, inputs, **options)), path)
    return read_matrix(path, "layer").as_shape(outputs, inputs)


def write_checkpoint(folder, config, tensors, names=("model.safetensors",)):
    """Tensors go to the shards alternately, so that every layer straddles them."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    for index, name in enumerate(names):
        save_file(dict(list(tensors.items())[index :: len(names)]), folder / name)
    return folder


def write_for_timing(folder, make, head=None):
    config, rng = SHAPES["smollm2-1.7b"], np.random.default_rng(0)
    width, hidden, vocabulary = (config[f"{n}_size"] for n in ("hidden", "intermediate", "vocab"))
    shapes = {f"self_attn.{name}": (width, width) for name in "qkvo"}
    shapes |= {"mlp.gate": (hidden, width), "mlp.up": (hidden, width), "mlp.down": (width, hidden)}
    tensors = {"model.embed_tokens.weight": halves(rng, 0.1, vocabulary, width)}
    tensors["model.norm.weight"] = ones = np.ones(width, np.float16)
    tensors |= named("lm_head", head(rng, vocabulary, width)) if head else {}
    layer = {"input_layernorm.weight": ones, "post_attention_layernorm.weight": ones}
    for name, shape in shapes.items():
        layer |= named(f"{name}_proj", make(rng, *shape))
    for index in range(config["num_hidden_layers"]):
        tensors |= named(f"model.layers.{index}.", layer)
    write_checkpoint(folder, config, tensors)


if __name__ == "__main__":
    exl2_mix = partial(exl2, mix=[(0.1, 5, 32), (1, 4, 32)])
    for name, makers in {
        "exl3-mul1": (exl3, partial(exl3, bits=6)),
        "exl3-mcg": (partial(exl3, codebook="mcg"), partial(exl3, bits=6, codebook="mcg")),
        "exl2": (exl2_mix, partial(exl2, mix=[(0.1, 8, 128), (1, 6, 128)])),
        "gptq": (partial(gptq, size=128, is_symmetric=True),),
        "awq": (partial(awq, size=128),),
        "fp8": (fp8,),
        "mxfp4": (mxfp4,),
    }.items():
        write_for_timing(Path(sys.argv[1], name), *makers)
