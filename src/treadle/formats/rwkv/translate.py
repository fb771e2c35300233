"""RWKV checkpoints from any source, brought to one set of names and conventions.

Those are the authors' names, with matrices as `[out, in]`, everything else as one row, and the
decays of versions 4 and 5 worked out. The settings follow from the tensors' shapes.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.errors import TreadleError
from treadle.formats.checkpoint import Checkpoint
from treadle.formats.transforms import renamed, transposed
from treadle.util.files import damaged
from treadle.weights import Dense, Grouped, Matrix, StoredMatrix, Weights
from treadle.weights.dense import F32
from treadle.weights.stored import row_range, unpacked

Tensors = dict[str, StoredMatrix]

LENGTH = 1 << 20  # the model has no limit of its own, but a reply that never ends should stop
_LOW_RANK = re.compile(r"\.att\.([wavg][12]|time_(maa|decay)_w[12])$")
_MATRIX = re.compile(r"(emb|head|key|value|receptance|gate|output)\.weight$")
# Token-shift vectors that some files stack: the prefix of their own names, and their last letters.
_FUSED_MIXES = {"x_rwkvag": ("x_", "rwkvag"), "time_maa_wkvrg": ("time_maa_", "wkvrg")}
# Applied in order, to the names of transformers and of flash-linear-attention.
FOLDER_NAMES = {
    r"^(rwkv|model)\.": "",
    r"^layers\.": "blocks.",
    r"^embeddings\.": "emb.",
    r"^lm_head\.": "head.",
    r"^norm\.": "ln_out.",
    r"^pre_ln\.": "blocks.0.ln0.",
    r"\.pre_(ln|norm)\.": ".ln0.",
    r"\.attn_norm\.": ".ln1.",
    r"\.ffn_norm\.": ".ln2.",
    r"\.(attention|attn)\.": ".att.",
    r"\.feed_forward\.": ".ffn.",
    r"(time_mix_.)[a-z]+$": r"\1",
    r"\.g_norm\.": ".ln_x.",
    r"\.x_x$": ".x_rwkvag",
    r"\.r_proj\.": ".receptance.",
    r"\.k_proj\.": ".key.",
    r"\.v_proj\.": ".value.",
    r"\.o_proj\.": ".output.",
    r"_lora\.lora\.0\.weight$": "1",
    r"_lora\.lora\.2\.weight$": "2",
    r"_lora\.lora\.2\.bias$": "0",
}
_GGUF_NAMES = {
    r"^token_embd\.": "emb.",
    r"^token_embd_norm\.": "blocks.0.ln0.",
    r"^output\.": "head.",
    r"^output_norm\.": "ln_out.",
    r"^blk\.": "blocks.",
    r"\.attn_norm\.": ".ln1.",
    r"\.attn_norm_2\.": ".ln2.",
    r"\.time_mix_": ".att.",
    r"\.channel_mix_": ".ffn.",
    r"\.ln\.": ".ln_x.",
    r"\.(lerp_\w+|[wavg]\d|[kr]_[ka]|first|decay\w*)\.weight$": r".\1",
}
_GGUF_VERSION_NAMES = {
    "rwkv6": {
        r"\.lerp_fused$": ".time_maa_wkvrg",
        r"\.lerp_": ".time_maa_",
        r"\.(w[12])$": r".time_maa_\1",
        r"\.first$": ".time_faaaa",
        r"\.decay": ".time_decay",
    },
    "rwkv7": {r"\.lerp_fused$": ".x_rwkvag", r"\.lerp_": ".x_"},
}
FOLDER_TYPES, GGUF_TYPES = ("rwkv", "rwkv5", "rwkv6", "rwkv7"), tuple(_GGUF_VERSION_NAMES)


def from_authors(path: Path, tensors: Tensors, is_transposed: bool = True) -> Checkpoint:
    """The model whose tensors are as in the authors' `.pth` files.

    Those hold their low-rank matrices as `[in, out]`, unless `is_transposed` is false.
    """
    return from_converted(path, _converted(tensors, version_of(path, tensors), is_transposed))


def replacements(config: Mapping[str, Any], tensors: Tensors) -> Tensors:
    """Some of a model's tensors, from the authors' conventions to those of a checkpoint here."""
    version = int(config["model_type"].removeprefix("rwkv"))
    return _standard(_converted(tensors, version, True), version, config["attention_hidden_size"])


def _converted(tensors: Tensors, version: int, is_transposed: bool) -> Tensors:
    """The tensors, with low-rank matrices as `[out, in]` and the decays worked out."""

    def converted(name: str, tensor: StoredMatrix) -> StoredMatrix:
        if _LOW_RANK.search(name) and is_transposed:
            return transposed(tensor, 5 if name.endswith("time_maa_w2") else 1)
        if name.endswith(".time_decay") and version < 6:
            return _mapped(tensor, lambda t: -np.exp(t) if version == 4 else np.exp(-np.exp(t)))
        return _mapped(tensor, np.exp) if name.endswith(".time_first") and version == 5 else tensor

    return {name: converted(name, tensor) for name, tensor in tensors.items()}


def from_folder(folder: Path, config: Mapping[str, Any], tensors: Tensors) -> Checkpoint:
    """The model in a folder of transformers or of flash-linear-attention."""
    is_transposed = not any("_lora." in name for name in tensors)
    model = from_authors(folder, renamed(tensors, FOLDER_NAMES), is_transposed)
    kept = {name: config.get(name) for name in ("eos_token_id", "tie_word_embeddings")}
    kept["layer_norm_epsilon"] = config.get("layer_norm_epsilon", config.get("norm_eps"))
    return replace(model, config=model.config | kept)


def from_gguf(path: Path, metadata: dict[str, Any], stored: Tensors) -> Checkpoint:
    """The model in a GGUF file."""
    architecture = metadata["general.architecture"]
    tensors = renamed(stored, _GGUF_NAMES | _GGUF_VERSION_NAMES[architecture])
    # The converter shrinks later layers' outputs, for engines that halve the stream as they go.
    period = metadata.get(f"{architecture}.rescale_every_n_layers")
    for name in tensors:
        layer = re.fullmatch(r"blocks\.(\d{1,2})\.(att\.output|ffn\.value)\.weight", name)
        if layer and isinstance(period, int) and period > 0:
            tensors[name] = _scaled(tensors[name], int(layer[1]) // period)
    settings = {
        "head_size": metadata.get(f"{architecture}.wkv.head_size"),
        "layer_norm_epsilon": metadata.get(f"{architecture}.attention.layer_norm_epsilon"),
    }
    return replace(from_converted(path, tensors, **settings), vocabulary=metadata)


def version_of(path: Path, tensors: Tensors) -> int:
    """RWKV's version, from 4 to 7, as a tensor of the first block tells it."""
    for version, sign in ((7, "r_k"), (6, "time_maa_x"), (5, "ln_x.weight"), (4, "time_first")):
        if f"blocks.0.att.{sign}" in tensors:
            return version
    raise TreadleError(
        f"{path} holds no whole RWKV model of versions 4 to 7; download it again, or for another "
        "architecture give its folder"
    )


def from_converted(path: Path, tensors: Tensors, **settings: Any) -> Checkpoint:
    """The model whose low-rank matrices and decays are already converted, as rwkv.cpp's are."""
    version = version_of(path, tensors)

    def shape(name: str) -> tuple[int, int]:
        return Weights(tensors).shape(name)

    width = shape("blocks.0.att.key.weight")[0]
    layers = len([name for name in tensors if ".ln1.w" in name])
    config = {
        "model_type": f"rwkv{version}",
        "max_position_embeddings": LENGTH,
        "num_hidden_layers": layers,
        "vocab_size": shape("emb.weight")[0],
        "hidden_size": shape("emb.weight")[1],
        "attention_hidden_size": width,
        "intermediate_size": shape("blocks.0.ffn.key.weight")[0],
    }
    if version == 5 and "blocks.0.att.time_first" in tensors:
        config["head_size"] = width // shape("blocks.0.att.time_first")[1]
    elif version > 4:
        config["head_size"] = shape(f"blocks.0.att.{'r_k' if version == 7 else 'time_faaaa'}")[1]
    if version == 6:
        config["mix_rank"] = shape("blocks.0.att.time_maa_w2")[1]
        config["decay_rank"] = shape("blocks.0.att.time_decay_w2")[1]
    if version == 7:
        for role in "wagv" if layers > 1 else "wag":  # the first layer has no value residual
            config[f"{role}_rank"] = shape(f"blocks.{layers - 1}.att.{role}2")[1]

    if not all(config.values()):
        raise damaged(path, "the shapes of its tensors do not fit together")
    for name in tensors:
        if name.endswith(("time_state", "s_emb.weight")):
            raise TreadleError(
                f"{path} has {name}: tuned states and DeepEmbed are not supported; "
                "use a plain model"
            )
    return Checkpoint(config | settings, Weights(_standard(tensors, version, width)))


def _standard(tensors: Tensors, version: int, width: int) -> Tensors:
    """The tensors, with fused vectors apart, and each vector as a row of a number a feature."""
    standard: Tensors = {}
    for name, tensor in tensors.items():
        module, _, last = name.rpartition(".")
        if last in _FUSED_MIXES:
            prefix, roles = _FUSED_MIXES[last]
            for row, role in enumerate(roles[: tensor.shape[0]]):
                standard[f"{module}.{prefix}{role}"] = row_range(tensor, row, row + 1)
        elif version == 5 and last in ("time_first", "time_decay"):  # perhaps one for each head
            repeats = width // tensor.size
            spread = _mapped(tensor, lambda t, n=repeats: t.repeat(n), tensor.size * repeats)
            standard[name.replace("time_first", "time_faaaa")] = spread
        elif not re.fullmatch(r"blocks\.0\.att\.v[012]", name):  # the first layer has no use for it
            is_matrix = _MATRIX.search(name) or _LOW_RANK.search(name)
            standard[name] = tensor if is_matrix else _mapped(tensor, lambda t: t)
    return standard


def _mapped(
    tensor: StoredMatrix, function: Callable[..., NDArray[Any]], size: int = 0
) -> StoredMatrix:
    """A function of all of a small tensor's numbers, as one row."""

    def read(start: int, stop: int) -> Matrix:
        with np.errstate(over="ignore"):
            return Dense(function(tensor.dequantize().ravel())[None])

    return StoredMatrix((1, size or tensor.size), F32, read, tensor.spans)


def _scaled(tensor: StoredMatrix, exponent: int) -> StoredMatrix:
    """The tensor times 2 to this power, in its own coding."""
    power_of_two = 2.0**exponent

    def read(start: int, stop: int) -> Matrix:
        rows = unpacked(tensor.read(start, stop))
        if isinstance(rows, Dense):
            return Dense.rounded(rows.dequantize() * power_of_two, rows.coding)
        assert isinstance(rows, Grouped)
        if rows.scales is None:
            return replace(rows, factors=np.add(rows.factors, np.uint8(exponent)))  # type: ignore[arg-type]
        return replace(rows, scales=rows.scales * np.float16(power_of_two))

    return replace(tensor, read=read)
