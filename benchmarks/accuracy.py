"""Mean KL divergence from transformers in float32: treadle's, and llama.cpp's on the same files.

    python benchmarks/accuracy.py CHECKPOINT [QUANTIZED.gguf ...] --text FILE
        [--llama-perplexity PATH --float-gguf FILE]

The windows are those of `llama-perplexity -c 512`, which scores the second half of each. That
program can be judged only against its own logits, so it gets a float GGUF of the checkpoint.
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
from treadle.options import LoadOptions

WINDOW = 512
SCORED = slice(WINDOW // 2, WINDOW - 1)


def treadle_scores(model: str, windows: list[list[int]]) -> Iterator[torch.Tensor]:
    backend = Plan(model, LoadOptions(length=WINDOW, max_batch=WINDOW)).load_backend()
    for window in windows:
        logits = backend.step([Segment(window, 0, [range(pages_for(WINDOW))], WINDOW)])
        yield torch.tensor(logits[SCORED]).log_softmax(-1)
    backend.close()


def peer_divergences(args: argparse.Namespace) -> dict[str, float]:
    with TemporaryDirectory() as folder:

        def run(model: str, *flags: str) -> str:
            shared = ["-f", args.text, "-c", str(WINDOW), "--chunks", str(args.windows)]
            command = [args.llama_perplexity, "-m", model, *shared, *flags]
            command += ["--kl-divergence-base", str(Path(folder) / "logits")]
            done = subprocess.run(command, capture_output=True, text=True, check=True)
            return done.stdout + done.stderr

        run(args.float_gguf)
        return {
            file: float(re.findall(r"Mean\s+KLD:\s+([\d.]+)", run(file, "--kl-divergence"))[0])
            for file in args.files
        }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint")
    parser.add_argument("files", nargs="*")
    parser.add_argument("--text", required=True)
    parser.add_argument("--windows", type=int, default=16)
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
    theirs = peer_divergences(args) if args.llama_perplexity else {}
    for model in [args.checkpoint, *args.files]:
        pairs = zip(expected, treadle_scores(model, windows), strict=True)
        ours = sum(float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs) / len(windows)
        line = f"{model}: treadle {ours:.6f}"
        if model in theirs:
            line += f", llama.cpp {theirs[model]:.6f}, ratio {ours / theirs[model]:.3f}"
        print(line)


if __name__ == "__main__":
    main()
