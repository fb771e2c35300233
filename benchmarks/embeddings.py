"""Time the embedding of passages of mixed lengths, by treadle and its peers, and their errors.

    python benchmarks/embeddings.py FOLDER treadle treadle:q8 sentence-transformers:16 \\
        onnx:model_quantized.onnx:8 llama.cpp:llama-embedding:model.gguf:512

FOLDER is a sentence-transformers model with mean pooling. The last number of a peer is its batch:
in texts, or for llama.cpp in tokens. Each time runs from the strings to the vectors, with the
model loaded, in a process of its own. Errors are from sentence-transformers in float32.
"""

import argparse
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from subprocess import DEVNULL, PIPE, Popen
from tempfile import NamedTemporaryFile
from time import perf_counter
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from treadle import LLM
from treadle.util import machine

Embed = Callable[[list[str]], Any]
_JUDGED = 100  # passages whose errors are measured
_MEDIAN_WORDS, _MOST_TOKENS = 55, 256


def passages(folder: str, count: int) -> tuple[list[str], int]:
    """Stretches of Python's manual, of log-normal lengths, and how many tokens they have."""
    words = re.findall(r"[A-Za-z][a-z]*[.,]?", " ".join(topics.values()))
    tokenizer, rng = _tokenizer(folder), np.random.default_rng(0)
    texts, tokens = list[str](), 0
    while len(texts) < count:
        length = 3 + int(rng.lognormal(np.log(_MEDIAN_WORDS), 0.8))
        text = " ".join(words[(start := rng.integers(len(words) - length)) : start + length])
        if (size := len(tokenizer.encode(text))) <= _MOST_TOKENS:
            texts.append(text)
            tokens += size
    return texts, tokens


def _tokenizer(folder: str) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def treadle(folder: str, quant: str | None = None) -> Embed:
    return LLM(folder, device="cpu", quant=quant).embed


def sentence_transformers(folder: str, batch: str, dtype: str = "float32") -> Embed:
    from sentence_transformers import SentenceTransformer  # type: ignore[import-not-found]

    model = SentenceTransformer(folder, device="cpu", model_kwargs={"dtype": dtype})
    return lambda texts: model.encode(texts, batch_size=int(batch))


def onnx(folder: str, file: str, batch: str) -> Embed:
    """ONNX Runtime, on batches of texts that are sorted by their tokens, to pad the least."""
    import onnxruntime  # type: ignore[import-not-found]

    options, tokenizer = onnxruntime.SessionOptions(), _tokenizer(folder)
    options.intra_op_num_threads = machine.usable_cores()
    session = onnxruntime.InferenceSession(file, options)

    def embed(texts: list[str]) -> Any:
        ids = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, sums = np.argsort(list(map(len, ids))), {}
        for start in range(0, len(ids), int(batch)):
            chosen = order[start : start + int(batch)]
            tokens = np.zeros((len(chosen), len(ids[chosen[-1]])), np.int64)
            mask = np.zeros_like(tokens)
            for row, index in enumerate(chosen):
                tokens[row, : len(ids[index])], mask[row, : len(ids[index])] = ids[index], 1
            given = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}
            for index, rows in zip(chosen, session.run(None, given)[0], strict=True):
                sums[index] = rows[: len(ids[index])].sum(0)
        return np.array([sums[index] for index in range(len(ids))])

    return embed


def llama_cpp(texts: list[str], program: str, gguf: str, batch: str, *flags: str) -> Any:
    """The vectors, and the seconds until the program starts to print them."""
    with NamedTemporaryFile("w") as file:
        file.write("\n".join(texts))
        file.flush()
        sizes = ["-c", batch, "-b", batch, "-t", str(machine.usable_cores())]
        command = [program, "-m", gguf, "-f", file.name, "--embd-output-format", "raw", *sizes]
        start = perf_counter()
        with Popen([*command, *flags], stdout=PIPE, stderr=DEVNULL, text=True) as process:
            assert process.stdout
            first = next(line for line in process.stdout if line.strip())
            seconds = perf_counter() - start
            return np.loadtxt([first, *process.stdout], ndmin=2), seconds


def timed(contender: str, folder: str, texts: list[str]) -> tuple[Any, float, float]:
    """A contender's vectors, its seconds, and by how many MB its peak memory grew."""
    name, *settings = contender.split(":")
    if name == "llama.cpp":
        vectors, seconds = llama_cpp(texts, *settings)
        return vectors[:_JUDGED], seconds - llama_cpp(texts[:1], *settings)[1], np.nan
    embed = globals()[name.replace("-", "_")](folder, *settings)
    embed(texts[:32])
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of loading
    before, start = _peak_megabytes(), perf_counter()
    vectors = embed(texts)
    return vectors[:_JUDGED], perf_counter() - start, _peak_megabytes() - before


def _peak_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024e-6


def exact(folder: str, texts: list[str]) -> Any:
    return _unit(sentence_transformers(folder, "4")(texts[:_JUDGED]))


def _unit(vectors: Any) -> Any:
    return vectors / np.linalg.norm(vectors.astype(float), axis=1, keepdims=True)


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a new process, whose threads and memory end with it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("contenders", nargs="+")
    parser.add_argument("--passages", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    texts, tokens = passages(args.folder, args.passages)
    expected = apart(exact, args.folder, texts)
    print(f"{len(texts)} passages, {tokens} tokens")
    for contender in args.contenders * args.rounds:
        vectors, seconds, growth = apart(timed, contender, args.folder, texts)
        errors = 1 - (_unit(vectors) * expected).sum(1)
        print(
            f"{contender}: {seconds:.2f} s, {tokens / seconds:.0f} tokens/s, {growth:.0f} MB more; "
            f"1 - cosine is {errors.mean():.1e}, and at worst {errors.max():.1e}",
            flush=True,
        )


if __name__ == "__main__":
    main()
