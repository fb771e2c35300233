"""Time from an image's file to the first token, beside transformers and llama.cpp.

    python benchmarks/images.py MODEL PHOTO --llama-cpp llama-mtmd-cli MODEL.gguf MMPROJ.gguf

MODEL is a checkpoint that transformers reads. The engines take turns, and each is loaded before it
is timed. Precision is the KL divergence from transformers in float32, over that one's reply.
"""

import argparse
import re
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import pairwise, takewhile
from statistics import median
from time import perf_counter
from typing import Any

import torch
from compare import ratio, spread
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from treadle import LLM, Sampling
from treadle.util import machine

QUESTION = "Describe this image."
_REPLY_TOKENS = 32
_TIMESTAMP = re.compile(r"^(\d+)\.(\d+)\.(\d+)\.\d+ ", re.MULTILINE)  # minutes, s, ms and µs


def chat_about(image: Any) -> list[dict[str, Any]]:
    parts = [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": parts}]


class Treadle:
    """Without a prefix cache, it keeps nothing of an image from one round to the next."""

    def __init__(self, llm: LLM, photo: str) -> None:
        self._llm, self._photo = llm, photo
        llm.warmup()

    def seconds(self) -> float:
        started = perf_counter()
        result = self._llm.chat(chat_about(self._photo), Sampling(temperature=0), max_tokens=1)
        assert not result.cached_tokens
        return perf_counter() - started

    def pauses(self) -> list[float]:
        """The times between another stream's tokens, from an image's file to its first token."""
        endless = Sampling(temperature=1, seed=0, ignore_eos=True)
        with self._llm.submit("Once", endless) as other, ThreadPoolExecutor(1) as pool:
            answered = pool.submit(self.seconds)
            times = [perf_counter() for _ in takewhile(lambda _: not answered.done(), other)]
        return [later - earlier for earlier, later in pairwise(times)]

    def logits(self, reply: list[int]) -> torch.Tensor:
        session = self._llm.session().feed(self._llm.tokenizer.encode_chat(chat_about(self._photo)))
        rows = [session.logits, *(session.feed([token]).logits for token in reply[:-1])]
        return torch.stack([torch.tensor(row) for row in rows])


class Transformers:
    def __init__(self, model: str, dtype: str, photo: str) -> None:
        self._processor: Any = AutoProcessor.from_pretrained(model)  # type: ignore[no-untyped-call]
        self._model: Any = AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)
        self._photo = photo

    def seconds(self) -> float:
        started = perf_counter()
        self.reply(1)
        return perf_counter() - started

    def reply(self, length: int, **options: Any) -> Any:
        text = self._processor.apply_chat_template(chat_about(None), add_generation_prompt=True)
        inputs = self._processor(text=text, images=[Image.open(self._photo)], return_tensors="pt")
        return self._model.generate(
            **inputs.to(self._model.dtype),
            max_new_tokens=length,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )

    def logits(self, reply: list[int]) -> torch.Tensor:
        tokens = iter(reply)
        forced = self.reply(len(reply), prefix_allowed_tokens_fn=lambda *_: [next(tokens)])
        return torch.cat(forced.logits)


def llama_cpp_seconds(binary: str, model: str, mmproj: str, photo: str, *flags: str) -> float:
    """By its log: from the line that follows loading and warming up, to its report."""
    command = [binary, "-m", model, "--mmproj", mmproj, "--image", photo, "-p", QUESTION, *flags]
    command += ["-n", "0", "-c", "4096", "-lv", "4", "--log-timestamps", "--log-prefix"]
    log = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    start, end = log.rindex("main: loading model"), log.index("llama_perf_context_print")
    first, last = (_TIMESTAMP.findall(log, 0, place)[-1] for place in (start, end))
    minutes, seconds, milliseconds = (int(b) - int(a) for a, b in zip(first, last, strict=True))
    return 60 * minutes + seconds + milliseconds / 1000


def divergences(
    engines: dict[str, Treadle | Transformers], judge: Transformers
) -> dict[str, float]:
    """Each engine's mean KL divergence from the judge."""
    exact = torch.cat(judge.reply(_REPLY_TOKENS).logits).log_softmax(-1)
    reply = exact.argmax(-1).tolist()
    return {
        name: float((exact.exp() * (exact - each.logits(reply).log_softmax(-1))).sum(-1).mean())
        for name, each in engines.items()
        if each is not judge
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model")
    add("photo")
    add("--llama-cpp", nargs=3, metavar=("BINARY", "GGUF", "MMPROJ"))
    add("--dtypes", nargs="*", default=["float32", "bfloat16"], help="of transformers")
    add("--quant", help="treadle's")
    add("--threads", type=int, default=machine.usable_cores())
    add("--rounds", type=int, default=5, help="with 0, only the precision is measured")
    add("--skip-precision", action="store_true")
    add("--pauses", action="store_true", help="also time another stream beside an image")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    with ExitStack() as stack:
        options = {"device": "cpu", "threads": args.threads, "quant": args.quant, "prefix_cache": 0}
        ours = Treadle(stack.enter_context(LLM(args.model, draft="none", **options)), args.photo)
        peers = {f"transformers {d}": Transformers(args.model, d, args.photo) for d in args.dtypes}
        engines: dict[str, Treadle | Transformers] = {"treadle": ours, **peers}
        if args.skip_precision:
            ours.seconds()  # which loads the tower
        else:
            for name, value in divergences(engines, peers["transformers float32"]).items():
                print(f"{name}: KL {value:.1e}")
        if args.pauses:
            pauses = sorted(1000 * each for each in ours.pauses())
            longest = ", ".join(f"{each:.0f}" for each in pauses[-8:])
            print(f"{len(pauses)} pauses, in ms: median {median(pauses):.0f}, longest {longest}")
        timers: dict[str, Callable[[], float]] = {name: e.seconds for name, e in engines.items()}
        for state in ("on", "off") if args.llama_cpp else ():
            arguments = *args.llama_cpp, args.photo, "-t", str(args.threads), "-fa", state
            timers[f"llama.cpp -fa {state}"] = partial(llama_cpp_seconds, *arguments)
        rounds = [{name: timer() for name, timer in timers.items()} for _ in range(args.rounds)]
    times = {name: [each[name] for each in rounds] for name in timers if rounds}
    for name in sorted(times, key=lambda name: median(times[name])):
        own = times[name]
        print(f"{name}: {spread(own, '.2f')} s, ratio {ratio(own, times['treadle'])}")


if __name__ == "__main__":
    main()
