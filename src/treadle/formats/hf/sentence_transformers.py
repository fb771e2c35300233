"""The files with which sentence-transformers makes an embedding model or a reranker of a folder.

They become the settings of `Checkpoint.pooling`, which GGUF files have too. Each is optional:

- `task`: "embed" or "rerank";
- `modes` and `include_prompt`: those of the pooling;
- `modules`: the settings of each later module, with its `type` and the `name` of its tensors;
- `prompts`, `default_prompt_name`, `max_seq_length` and `do_lower_case`: of the input;
- `activation_fn` and `labels`: of a reranker's scores.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError
from treadle.formats import pytorch, safetensors
from treadle.formats.quant.safetensors_formats import as_matrices
from treadle.formats.transforms import renamed
from treadle.util.files import damaged, read_json, read_optional_json, read_text
from treadle.weights import StoredMatrix

MODULES = "modules.json"
_OF_MODEL, _OF_TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
FILES = MODULES, _OF_MODEL, _OF_TRANSFORMER
_WEIGHTS, _OLDER_WEIGHTS = "model.safetensors", "pytorch_model.bin"
_MODULE_FILE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")
# Older files have a flag for each mode. Several modes' rows are joined in this order.
_MODE_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
# Its first release has no such files, and only its name tells it from a chat model.
_RERANKER_NAME = re.compile(r"qwen3-reranker", re.IGNORECASE)


def own_files(names: list[str]) -> set[str]:
    """Those of a repository's files that are read here."""
    found = {name for name in names if name in FILES or _MODULE_FILE.fullmatch(name)}
    safe = (name for name in found if name.endswith(_WEIGHTS))
    return found - {name.replace(_WEIGHTS, _OLDER_WEIGHTS) for name in safe}


def read_pooling(
    folder: Path, config: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, StoredMatrix]]:
    """A folder's pooling settings, and the tensors of its modules."""
    of_model, of_transformer = (read_optional_json(folder / name) for name in FILES[1:])
    in_config = config.get("sentence_transformers")
    activation = in_config.get("activation_fn") if isinstance(in_config, dict) else None
    activation = activation or config.get("sbert_ce_default_activation_function")
    settings = {
        "prompts": of_model.get("prompts"),
        "default_prompt_name": of_model.get("default_prompt_name"),
        "activation_fn": of_model.get("activation_fn", activation),
        "do_lower_case": of_transformer.get("do_lower_case"),
        "max_seq_length": of_transformer.get("max_seq_length") or _tokenizer_length(folder),
    }
    # A snapshot in the hub's cache lies two folders below the model's name.
    *_, above, parent, name = "", "", *folder.absolute().parts
    is_named = _RERANKER_NAME.search(above if parent == "snapshots" else name)
    if of_model.get("model_type") == "CrossEncoder" or is_named:
        settings["task"] = "rerank"

    modules, tensors = [], dict[str, StoredMatrix]()
    for index, (kind, place) in enumerate(_listed_modules(folder)):
        if kind == "Pooling":
            settings |= _pooling(read_json(place / "config.json"))
        elif kind != "Transformer":
            own, prefix = read_optional_json(place / "config.json"), f"module_{index}"
            modules.append(own | {"type": kind, "name": prefix})
            if kind in ("Dense", "LayerNorm") and not own.get("use_residual"):
                tensors |= renamed(_tensors(place), {r"^\w+": prefix})
    return settings | {"modules": modules}, tensors


def _tokenizer_length(folder: Path) -> int | None:
    """The limit in a folder's tokenizer settings. One with no limit has a huge number there."""
    with suppress(TreadleError):  # whatever reads the tokenizer will say what is wrong
        length = read_optional_json(folder / "tokenizer_config.json").get("model_max_length")
        return length if type(length) is int and 0 < length < 2**31 else None
    return None


def _listed_modules(folder: Path) -> list[tuple[str, Path]]:
    """Each module's type and folder."""
    if not (path := folder / MODULES).exists():
        return []
    with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        listed = [(each["type"], each["path"]) for each in json.loads(read_text(path))]
        if all(re.fullmatch(r"[\w-]*", place) for _, place in listed):
            return [(kind.rpartition(".")[2], folder / place) for kind, place in listed]
    raise damaged(path, "it is no list of modules, each with a type and a folder beside it")


def _pooling(config: dict[str, Any]) -> dict[str, Any]:
    flagged = [mode for flag, mode in _MODE_FLAGS.items() if config.get(f"pooling_mode_{flag}")]
    modes = config.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    return {"modes": modes, "include_prompt": config.get("include_prompt")}


def _tensors(folder: Path) -> dict[str, StoredMatrix]:
    path, older = folder / _WEIGHTS, folder / _OLDER_WEIGHTS
    if older.exists() and not path.exists():
        return pytorch.read_tensors(older)
    return as_matrices(safetensors.read_header(path)[1], {})
