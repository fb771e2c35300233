import io
import json
from pathlib import Path
from typing import Any

import pytest
import sentencepiece
from huggingface_hub import snapshot_download
from sentencepiece import sentencepiece_model_pb2
from transformers import AutoTokenizer

from treadle.text.tokenizer import Tokenizer
from treadle.text.tokenizers.from_folder import tokenizer_from_folder
from treadle.text.tokenizers.from_gguf import tokenizer_from_gguf

CORPUS = [
    "The weaver presses the treadle and the shuttle crosses the warp.",
    "What is 3333+777? It's 4110, isn't it?",
    "Hello world, hello there; the other mother gathers heather.",
    "def loom(thread):    return thread + 1",
    "Un café très naïf à côté de l'église.",
]
TURNS = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|> assistant\n{% endif %}"
)


def download(model: str) -> Path:
    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
    return Path(snapshot_download(model, allow_patterns=files))


def byte_level_metadata(folder: Path, pre: str) -> dict[str, Any]:
    stored = json.loads((folder / "tokenizer.json").read_bytes())
    ids, merges = stored["model"]["vocab"], stored["model"]["merges"]
    controls = {added["id"] for added in stored["added_tokens"]}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get),
        "tokenizer.ggml.token_type": [3 if token in controls else 1 for token in range(len(ids))],
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in merges],
    }


@pytest.fixture(scope="session")
def smol_folder() -> Path:
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def gpt2_folder() -> Path:
    return download("openai-community/gpt2")


@pytest.fixture(scope="session")
def spm_model() -> bytes:
    """A tiny model with the settings of Llama 2's."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=380,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


@pytest.fixture(scope="session")
def spm_folder(spm_model: bytes, tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("spm")
    (folder / "tokenizer.model").write_bytes(spm_model)
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
        "eos_token": "</s>",
        "added_tokens_decoder": {
            "380": {"content": "<|im_start|>", "special": True, "normalized": False},
            "381": {"content": "<think>", "special": False, "normalized": False},
        },
        "chat_template": TURNS,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def llama_json_folder(spm_folder: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The same vocabulary as a tokenizer.json in the layout of Llama 2's."""
    folder = tmp_path_factory.mktemp("llama_json")
    AutoTokenizer.from_pretrained(spm_folder).save_pretrained(folder)
    stored = json.loads((folder / "tokenizer.json").read_bytes())
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    stored |= {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    return folder


@pytest.fixture(scope="session")
def smol_metadata(smol_folder: Path) -> dict[str, Any]:
    config = json.loads((smol_folder / "tokenizer_config.json").read_bytes())
    return byte_level_metadata(smol_folder, "smollm") | {
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": config["chat_template"],
    }


@pytest.fixture(scope="session")
def spm_metadata(spm_model: bytes) -> dict[str, Any]:
    pieces = sentencepiece_model_pb2.ModelProto.FromString(spm_model).pieces
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [entry.piece for entry in pieces] + ["<|im_start|>", "<think>"],
        "tokenizer.ggml.scores": [entry.score for entry in pieces] + [0.0, 0.0],
        "tokenizer.ggml.token_type": [entry.type for entry in pieces] + [3, 4],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": TURNS,
    }


@pytest.fixture(scope="session")
def ours(
    smol_folder: Path,
    gpt2_folder: Path,
    spm_folder: Path,
    llama_json_folder: Path,
    smol_metadata: dict[str, Any],
    spm_metadata: dict[str, Any],
) -> dict[str, Tokenizer | None]:
    """Every tokenizer under test, as "vocabulary/source"."""
    return {
        "smol/json": tokenizer_from_folder(smol_folder),
        "smol/gguf": tokenizer_from_gguf(smol_metadata),
        "gpt2/json": tokenizer_from_folder(gpt2_folder),
        "gpt2/gguf": tokenizer_from_gguf(byte_level_metadata(gpt2_folder, "gpt-2")),
        "spm/model": tokenizer_from_folder(spm_folder),
        "spm/json": tokenizer_from_folder(llama_json_folder),
        "spm/gguf": tokenizer_from_gguf(spm_metadata),
    }


@pytest.fixture(scope="session")
def judges(smol_folder: Path, gpt2_folder: Path, llama_json_folder: Path) -> dict[str, Any]:
    """What transformers makes of each vocabulary."""
    folders = {"smol": smol_folder, "gpt2": gpt2_folder, "spm": llama_json_folder}
    return {name: AutoTokenizer.from_pretrained(folder) for name, folder in folders.items()}
