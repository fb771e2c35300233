"""Finding a model: on disk, in the Hugging Face cache, or on the hub."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError
from treadle.files import as_path
from treadle.formats.safetensors import OTHER_WEIGHTS

_HUB_ID = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?")
_WANTED = [
    "*.safetensors",
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
_UNWANTED = ["*/*", *(f"{prefix}*" for prefix in OTHER_WEIGHTS)]


def locate(model: str | Path) -> Path:
    """The folder or file of a model, downloaded if it is a hub id that is not cached."""
    path = as_path(model)
    with suppress(OSError):
        if model != "" and path.exists():
            return path
    hub_id = _HUB_ID.fullmatch(model) if isinstance(model, str) else None
    if not hub_id or path.suffix in (".gguf", ".safetensors"):
        raise TreadleError(
            f"there is no model at '{model}'; give a folder, a GGUF file or a hub id"
        )

    from huggingface_hub import snapshot_download

    def snapshot(**options: Any) -> Path:
        return Path(
            snapshot_download(
                hub_id["repo"],
                revision=hub_id["revision"],
                allow_patterns=_WANTED,
                ignore_patterns=_UNWANTED,
                **options,
            )
        )

    # A cached model starts without the network. Other programs may have cached only part of it.
    with suppress(Exception):
        folder = snapshot(local_files_only=True)
        if all(any(folder.glob(part)) for part in ("config.json", "*.safetensors", "tokenizer.*")):
            return folder
    try:
        return snapshot()
    except Exception as error:  # the client raises its own errors, its transport's and the disk's
        reason = str(error).strip().partition("\n")[0]
        raise TreadleError(
            f"'{model}' is no folder or file here, and downloading it failed ({reason}); check "
            "the name and the network, and run `hf auth login` for a gated model"
        ) from error
