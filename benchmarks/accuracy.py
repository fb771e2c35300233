"""Mean KL divergence from transformers in float32: treadle's, and llama.cpp's on the same files.

    python benchmarks/accuracy.py CHECKPOINT [QUANTIZED.gguf ...] --text FILE
        [--cache-bits BITS ...] [--llama-perplexity PATH --float-gguf FILE]

The windows are those of `llama-perplexity -c 512`, which scores the second half of each. That
program can be judged only against its own logits, so it gets a float GGUF of the checkpoint.
Quantized caches are tried with the float weights, so that nothing else is rounded.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM

from treadle import LLM
from treadle.backends import Segment
from treadle.backends.base import pages_for
from treadle.formats.hub import locate
from treadle.loading import Plan
from treadle.options import LoadOptions, cache_bits_of

WINDOW = 512
SCORED = slice(WINDOW // 2, WINDOW - 1)
PEER_CACHES = {16: "f16", 8: "q8_0", 4: "q4_0"}
Setting = tuple[str, tuple[int, int]]  # a model, and the bits of its keys and values


def treadle_scores(setting: Setting, windows: list[list[int]]) -> Iterator[torch.Tensor]:
    model, bits = setting
    options = LoadOptions(length=WINDOW, max_batch=WINDOW, cache_bits=bits)
    backend = Plan(model, options).load_backend()
    for window in windows:
        logits = backend.step([Segment(window, 0, [range(pages_for(WINDOW))], WINDOW)])
        yield torch.tensor(logits[SCORED]).log_softmax(-1)
    backend.close()


def peer_divergences(args: argparse.Namespace, settings: list[Setting]) -> dict[Setting, float]:
    with TemporaryDirectory() as folder:

        def run(model: str, *flags: str) -> str:
            shared = ["-f", args.text, "-c", str(WINDOW), "--chunks", str(args.windows)]
            command = [args.llama_perplexity, "-m", model, *shared, *flags]
            command += ["--kl-divergence-base", str(Path(folder) / "logits")]
            done = subprocess.run(command, capture_output=True, text=True, check=True)
            return done.stdout + done.stderr

        def divergence(model: str, bits: tuple[int, int]) -> float:
            file = args.float_gguf if model == args.checkpoint else model
            caches = "-ctk", PEER_CACHES[bits[0]], "-ctv", PEER_CACHES[bits[1]]
            return float(
                re.findall(r"Mean\s+KLD:\s+([\d.]+)", run(file, "--kl-divergence", *caches))[0]
            )

        run(args.float_gguf)
        return {s: divergence(*s) for s in settings if set(s[1]) <= PEER_CACHES.keys()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint")
    parser.add_argument("files", nargs="*")
    parser.add_argument("--text", required=True)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--cache-bits", type=cache_bits_of, nargs="+", default=[], metavar="K[,V]")
    parser.add_argument("--llama-perplexity")
    parser.add_argument("--float-gguf")
    args = parser.parse_args()

    with LLM(args.checkpoint) as llm:
        tokens = llm.tokenizer.encode(Path(args.text).read_text("utf-8-sig"))
    windows = [tokens[n * WINDOW : (n + 1) * WINDOW] for n in range(args.windows)]
    if len(windows[-1]) < WINDOW:
        parser.error(f"the text is shorter than {args.windows} windows")
    judge = AutoModelForCausalLM.from_pretrained(locate(args.checkpoint), dtype=torch.float32)
    with torch.no_grad():
        expected = [judge(torch.tensor([w])).logits[0, SCORED].log_softmax(-1) for w in windows]
    plain, *settings = [(model, (16, 16)) for model in (args.checkpoint, *args.files)]
    settings += [(args.checkpoint, bits) for bits in args.cache_bits]
    theirs = peer_divergences(args, settings) if args.llama_perplexity else {}
    for setting in [plain, *settings]:
        pairs = zip(expected, treadle_scores(setting, windows), strict=True)
        ours = sum(float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs) / len(windows)
        line = "{}, cache of {} bits".format(*setting) + f": treadle {ours:.6f}"
        if setting in theirs:
            line += f", llama.cpp {theirs[setting]:.6f}, ratio {ours / theirs[setting]:.3f}"
        print(line)


if __name__ == "__main__":
    main()
