"""Mean KL divergence from transformers in float32: treadle's, and llama.cpp's on the same files.

    python benchmarks/accuracy.py CHECKPOINT [QUANTIZED.gguf ...] --text FILE
        [--cache-bits BITS ...] [--llama-perplexity PATH --float-gguf FILE]

This is `treadle eval` with an outside judge as the reference. llama.cpp can be judged only against
its own logits, so it gets a float GGUF of the checkpoint.
Quantized caches are tried with the float weights, so that nothing else is rounded.
"""

import argparse
import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM

from treadle.formats.hub import locate
from treadle.measure.quality import (
    WINDOW,
    Predictions,
    Windows,
    plan_for,
    quality_of,
    scored_count,
    temporary_predictions,
    windows_of,
)
from treadle.options import LoadOptions, cache_bits_of
from treadle.util.files import read_text

PEER_CACHES = {16: "f16", 8: "q8_0", 4: "q4_0"}
Setting = tuple[str, tuple[int, int]]  # a model, and the bits of its keys and values


@torch.no_grad()
def ask_transformers(checkpoint: str, windows: Windows, predictions: Predictions) -> None:
    judge = AutoModelForCausalLM.from_pretrained(locate(checkpoint), dtype=torch.float32)
    for window in windows:
        for logits in judge(torch.tensor([window])).logits[0, WINDOW // 2 : -1].numpy():
            predictions.append(logits)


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

    float_plan = plan_for(args.checkpoint, LoadOptions())
    windows = windows_of(float_plan, read_text(Path(args.text)), args.windows)
    plain, *settings = [(model, (16, 16)) for model in (args.checkpoint, *args.files)]
    settings += [(args.checkpoint, bits) for bits in args.cache_bits]
    theirs = peer_divergences(args, settings) if args.llama_perplexity else {}
    with temporary_predictions(scored_count(windows), float_plan.model.vocabulary) as expected:
        ask_transformers(args.checkpoint, windows, expected)
        for setting in [plain, *settings]:
            model, bits = setting
            ours = quality_of(plan_for(model, LoadOptions(cache_bits=bits)), windows, expected).kl
            assert ours is not None
            line = f"{model}, cache of {bits} bits: treadle {ours:.6f}"
            if setting in theirs:
                line += f", llama.cpp {theirs[setting]:.6f}, ratio {ours / theirs[setting]:.3f}"
            print(line)


if __name__ == "__main__":
    main()
