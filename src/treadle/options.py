"""How a model is loaded. Each field is both a keyword of `LLM` and a command-line flag."""

import argparse
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from treadle.backends import DEVICES
from treadle.backends.base import MAX_BATCH
from treadle.errors import TreadleError
from treadle.util import checks
from treadle.util.checks import check_choice, check_flag, check_number, check_path, check_whole
from treadle.weights.rounding import QUANTS

Adapters = str | Path | Mapping[str, str | Path] | list[tuple[str, str]]

USUAL_ADAPTER = "default"  # applies to requests that name none
POOLINGS = "mean", "cls", "last", "rank", "none"
MAX_TOKENS = 2**30
MAX_RANKS = 64
LEAST_STATES = 3  # one to read, one to write, and one to go back to


def _option(
    help: str, check: Callable[..., object], default: Any = None, short: str = "", **argument: Any
) -> Any:
    """A field, with the check of its value and the arguments of its flag for argparse."""
    argument["help"] = help + (f" (default: {default})" if default else "")
    return field(default=default, metadata={"check": check, "short": short, "argument": argument})


def _whole(help: str, high: int, low: int = 1, **details: Any) -> Any:
    return _option(help, partial(check_whole, low=low, high=high), type=int, metavar="N", **details)


def _factor(help: str, short: str) -> Any:
    check = partial(check_number, low=0.001, high=1_000_000)
    return _option(help, check, short=short, type=float, metavar="X")


def _choice(help: str, choices: Collection[str]) -> Any:
    return _option(help, partial(check_choice, choices=choices), choices=list(choices))


def _switch(help: str, short: str = "") -> Any:
    return _option(help, check_flag, False, short, action="store_true")


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else str(value).split(",")


def cache_bits_of(value: object) -> tuple[int, int]:
    """The bits of the KV cache's keys, and of its values."""
    names = [str(part).strip() for part in _listed(16 if value is None else value)]
    if len(names) not in (1, 2) or not set(names) <= {"16", "8", "6", "4"}:
        raise TreadleError(f"cache_bits is {value!r:.60}; use 16, 8, 6 or 4, or two such as 8,4")
    return int(names[0]), int(names[-1])


def _named_adapter(text: str) -> tuple[str, str]:
    name, equals, path = text.partition("=")
    return (name, path) if equals and not Path(text).exists() else (USUAL_ADAPTER, text)


def adapters_of(value: Any) -> dict[str, str | Path]:
    """Each adapter's path by its name."""
    pairs = [(USUAL_ADAPTER, value)] if isinstance(value, str | Path) else value or []
    pairs = list(pairs.items()) if isinstance(pairs, Mapping) else pairs
    if not isinstance(pairs, list) or not all(type(p) is tuple and len(p) == 2 for p in pairs):
        raise TreadleError(f"lora is {value!r:.60}; use a path, or a dict of paths by name")
    for name, path in pairs:
        if not isinstance(path, str | PathLike):
            raise TreadleError(f"lora is {path!r:.60}; use a string or a Path")
        if not isinstance(name, str) or [each for each, _ in pairs].count(name) > 1:
            raise TreadleError(f"a lora is called {name!r:.60}; give each a name of its own")
    return dict(pairs)


def split_of(value: Any) -> list[int]:
    """The bytes that --gpu-split gives each device. It is empty for auto."""
    if value is None or (isinstance(value, str) and value == "auto"):
        return []
    with suppress(ValueError, TypeError, OverflowError):
        sizes = [int(float(part) * 2**30) for part in _listed(value)]
        if len(sizes) <= MAX_RANKS and min(sizes) >= 0 and 0 < max(sizes) < 2**60:
            return sizes
    raise TreadleError(f"gpu_split is {value!r:.60}; use auto, or GiB for each GPU as in 20,24")


@dataclass(frozen=True)
class LoadOptions:
    """The load options. `from_keywords` checks their values."""

    device: str | None = _choice(
        "where the model runs (default: cuda if it is there, or cpu)", DEVICES
    )
    quant: str | None = _choice("quantize a float checkpoint while loading it", QUANTS)
    tokenizer: str | Path | None = _option(
        "20B, world, or a tokenizer's file or folder", check_path, metavar="NAME"
    )
    chat_template: str | Path | None = _option(
        "a Jinja file to use instead of the model's chat template", check_path, metavar="FILE"
    )
    pooling: str | None = _choice(
        "use the model to embed, with this pooling, or to rank; none is to generate "
        "(default: as its files say)",
        POOLINGS,
    )
    length: int | None = _whole(
        "the most tokens in a sequence (default: the model's)", MAX_TOKENS, short="-l"
    )
    cache_size: int | None = _whole(
        "tokens in the KV cache of all sequences (default: what fits)", MAX_TOKENS, short="-cs"
    )
    cache_bits: int | str | tuple[int, int] | None = _option(
        "8, 6 or 4 bits for cached keys and values, or each their own as in 8,4 (default: 16)",
        lambda _, value: cache_bits_of(value),
        short="-cq",
        metavar="K[,V]",
    )
    states: int | None = _whole(
        "recurrent states in memory (default: what fits, up to 4 for each of --max-batch)",
        1 << 20,
        LEAST_STATES,
    )
    chunk_size: int | None = _whole(
        "the most tokens in a step (default: 512, or 4096 on a GPU)", 16384, short="-chunk_size"
    )
    max_batch: int = _whole("the most sequences in a step", MAX_BATCH, default=64)
    threads: int | None = _whole(
        "CPU threads, of each process (default: the usable physical cores)", 1024
    )
    rope_scale: float | None = _factor("divide positions by this: linear RoPE scaling", "-rs")
    rope_alpha: float | None = _factor("NTK RoPE scaling", "-ra")
    experts_per_token: int | None = _whole(
        "in a mixture of experts (default: the model's)", 1024, short="-ept"
    )

    memory: float | None = _option(
        "the most memory for weights and caches, of all models together (default: what is free)",
        partial(check_number, low=0.001, high=1_000_000),
        type=float,
        metavar="GB",
    )
    prefix_cache: float | None = _option(
        "memory for what finished requests computed (default: a quarter of what is free; all of "
        "the cache on a GPU or with -cs)",
        partial(check_number, low=0),
        type=float,
        metavar="GB",
    )
    draft: str | Path | None = _option(
        "speculative decoding: mtp, ngram, a model or draft head, or none; auto is the model's "
        "draft head, or else ngram on a CPU",
        check_path,
        default="auto",
        metavar="NAME",
    )
    mmproj: str | Path | None = _option(
        "the file with a GGUF model's vision tower (default: the one beside it)",
        check_path,
        metavar="FILE",
    )
    image_tokens: int | None = _whole(
        "the most tokens for an image, or 0 to take none (default: the model's, up to 4096)",
        16384,
        low=0,
    )
    lora: Adapters | None = _option(
        "a LoRA adapter; one with a name is only for requests that name it; may be repeated",
        lambda _, value: adapters_of(value),
        type=_named_adapter,
        action="append",
        metavar="[NAME=]PATH",
    )

    tensor_parallel: int | None = _option(
        "divide every layer among N GPUs or CPU processes (without N: all GPUs, or two processes)",
        lambda name, n: check_whole(name, None if isinstance(n, bool) else n, 1, MAX_RANKS),
        short="-tp",
        type=int,
        nargs="?",
        const=True,
        metavar="N",
    )
    gpu_split: str | Sequence[float] | None = _option(
        "the GiB to use of each GPU, cache included, as in 20,24; or auto for all that is free",
        lambda _, value: split_of(value),
        short="-gs",
        metavar="SIZES",
    )
    offload: bool = _switch("run on the CPU what does not fit on the GPUs, experts first")

    low_mem: bool = _switch("halve the default chunk size, for smaller buffers", "-lm")
    fast_safetensors: bool = _switch("read weights with direct I/O, past the page cache", "-fst")
    no_graphs: bool = _switch("on a GPU, launch each kernel directly, for debugging")
    no_flash_attn: bool = _switch("on a GPU, use plain unfused attention, for debugging", "-nfa")

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "LoadOptions":
        known = {option.name: option for option in fields(cls)}
        for name, value in keywords.items():
            if name not in known:
                raise TreadleError(f"there is no option {name!r}; use {', '.join(known)}")
            known[name].metadata["check"](name, value)
        given = {name: checks.plain(value) for name, value in keywords.items() if value is not None}
        return cls(**{"draft": keywords.get("draft", "auto")} | given)  # there, None is "off"


def spellings(name: str, *short: str) -> list[str]:
    """A flag with hyphens, and with underscores as ExLlama has it."""
    return [*filter(None, short), *dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])]


def add_args(parser: argparse.ArgumentParser, model_action: str = "store") -> None:
    """Add treadle's load flags to a parser, for `LLM.from_args`."""
    group = parser.add_argument_group("model")
    model_flags = ["-m", "--model", *spellings("model_dir")]
    group.add_argument(
        *model_flags, action=model_action, help="a hub id, hub id@branch, folder or file"
    )
    for option in fields(LoadOptions):
        flags = spellings(option.name, option.metadata["short"])
        flags += spellings("cache_quant") if option.name == "cache_bits" else []
        group.add_argument(*flags, default=option.default, **option.metadata["argument"])


def keywords_from(args: argparse.Namespace) -> dict[str, Any]:
    """The load options among parsed flags, as keywords for `LLM`."""
    return {option.name: getattr(args, option.name) for option in fields(LoadOptions)}
