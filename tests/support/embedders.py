"""The tiny embedding models and rerankers that `freeze_embedders.py` wrote, and their texts."""

import json
import shutil
from pathlib import Path

import numpy as np

SPECIMENS = Path(__file__).parents[1] / "embedder_specimens"
EMBEDDERS = ["bert", "xlm-roberta", "modernbert", "qwen3", "embeddinggemma"]
RERANKERS = [f"{name}-reranker" for name in EMBEDDERS[:4]]
LENGTH = 160  # of each, in tokens
QUERY = "Which pedal lifts the warp?"
TEXTS = [
    "A treadle is the pedal of a loom.",
    "Warp",
    "",
    "  Naïve WEAVERS,\tin  Köln: 12 shuttles… ﬁne!\n",
    "The shuttle carries the weft across, and the reed beats it into place. " * 2,
    "Each pedal lifts some threads of the warp. " * 40,  # too long
]


def expected(name):
    """What sentence-transformers gave for the texts, cut to the length, in each way of asking."""
    results = json.loads((SPECIMENS / name / "expected.json").read_text())
    return {way: np.array(values) for way, values in results.items()}


def changed(name, folder, files):
    """A copy of a specimen. Each of `files` is updated with its settings, or removed for None."""
    shutil.copytree(SPECIMENS / name, folder, ignore=shutil.ignore_patterns("*.gguf"))
    for file, settings in files.items():
        if settings is None:
            (folder / file).unlink()
            continue
        if isinstance(settings, dict):
            settings = json.loads((folder / file).read_text()) | settings
        (folder / file).write_text(json.dumps(settings))
    return folder
