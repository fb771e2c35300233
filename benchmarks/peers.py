"""The engines that treadle is timed against, each with the settings worth trying."""

import ctypes
import itertools
import json
import os
import re
import subprocess
from abc import ABC, abstractmethod
from dataclasses import dataclass
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np


@dataclass(frozen=True)
class Work:
    """What is timed: the prefill of a prompt, or the decode of some tokens."""

    name: str
    prompt: int
    generated: int
    sequences: int = 1  # only `llama-batched-bench` runs as many; other peers run one
    depth: int = 0  # cached tokens, read before the timing starts
    repeats: int = 3  # within a round


class Peer(ABC):
    """Another engine, with the settings to try it under."""

    name: str
    settings: list[list[str]]
    repeats_tokens = False

    @abstractmethod
    def rate(self, model: str, work: Work, threads: int, settings: list[str]) -> float:
        """Tokens a second."""

    def settings_for(self, work: Work) -> list[list[str]]:
        return self.settings


class Contest:
    """The peers under all their settings, round by round. One trial is too noisy to choose by."""

    def __init__(self, peers: list[Peer], model: str, work: Work, threads: int) -> None:
        self._job = model, work, threads
        self._entrants = [
            (peer, settings) for peer in peers for settings in peer.settings_for(work)
        ]
        self.rates: dict[str, list[float]] = {_label(*entrant): [] for entrant in self._entrants}

    def run_round(self) -> None:
        """Time each entrant once. Those that have stayed far behind then drop out."""
        for peer, settings in self._entrants:
            try:
                rate = peer.rate(*self._job, settings)
            except subprocess.CalledProcessError:  # not every setting takes every model
                rate = 0
            self.rates[_label(peer, settings)].append(rate)
        own = [self.rates[_label(*entrant)] for entrant in self._entrants]
        is_first_round = all(len(rates) == 1 for rates in own)
        least = max(map(max, own), default=0) * (0.55 if is_first_round else 0.85)
        self._entrants = [e for e, r in zip(self._entrants, own, strict=True) if max(r) >= least]

    @property
    def fastest(self) -> list[float]:
        return max((self.rates[_label(*entrant)] for entrant in self._entrants), key=median)


def _label(peer: Peer, settings: list[str]) -> str:
    return " ".join([peer.name, *settings])


def _usage_of(binary: str) -> str:
    with TemporaryDirectory() as folder:  # some write a log even for this
        command = [os.path.realpath(binary), "--help"]
        return subprocess.run(command, capture_output=True, text=True, cwd=folder).stdout


class LlamaBench(Peer):
    """`llama-bench`, of llama.cpp or a fork."""

    def __init__(self, name: str, binary: str) -> None:
        self.name, self._binary = name, binary
        usage = _usage_of(binary)
        spellings = {"--load-mode": "none", "--mmap": "0"}
        no_mmap = next(([flag, value] for flag, value in spellings.items() if flag in usage), [])
        self._has_depth = "--n-depth" in usage
        switches = [flag for flag in ("--flash-attn", "--run-time-repack") if flag in usage]
        choices = itertools.product(*([(flag, "0"), (flag, "1")] for flag in switches))
        self.settings = [[*no_mmap, *itertools.chain(*choice)] for choice in choices]

    def rate(self, model: str, work: Work, threads: int, settings: list[str]) -> float:
        sizes = f"-p {work.prompt} -n {work.generated}"
        if work.depth and self._has_depth:
            sizes += f" -d {work.depth}"
        elif work.depth:
            sizes = f"-p 0 -n 0 -gp {work.depth},{work.generated}"
        flags = f"{sizes} -t {threads} -r {work.repeats} -o json".split()
        command = [self._binary, "-m", model, *flags, *settings]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        samples = json.JSONDecoder().raw_decode(output, output.index('"samples_ts": ') + 14)[0]
        return float(median(samples))


class LlamaBatchedBench(Peer):
    """`llama-batched-bench`, which is used for decode alone."""

    def __init__(self, name: str, binary: str) -> None:
        self.name, self._binary = name, binary
        usage = _usage_of(binary)
        # ik_llama.cpp gives all sequences the same token, so that they choose the same experts.
        self.repeats_tokens = "--run-time-repack" in usage
        if self.repeats_tokens:
            self.settings = [["--no-mmap", "-rtr"], ["--no-mmap", "-rtr", "-no-fa"], ["--no-mmap"]]
        else:
            self.settings = [["--load-mode", "none", "-fa", state] for state in ("on", "off")]

    def rate(self, model: str, work: Work, threads: int, settings: list[str]) -> float:
        cache = work.sequences * (work.generated + 256)
        flags = f"-t {threads} -c {cache} -npp 1 -ntg {work.generated} -npl {work.sequences}"
        command = [
            os.path.realpath(self._binary),
            "-m",
            os.path.realpath(model),
            *flags.split(),
            *settings,
        ]
        with TemporaryDirectory() as folder:  # for its log
            output = subprocess.check_output(
                command, stderr=subprocess.STDOUT, text=True, cwd=folder
            )
        [row] = re.findall(r"^\| +1 \|.*", output, re.MULTILINE)
        return float(row.split("|")[8])


class RwkvCpp(Peer):
    """rwkv.cpp through its C interface, whose cost in Python is far below a token's."""

    def __init__(self, name: str, library: str) -> None:
        self.name, self._library = name, ctypes.CDLL(library)
        self._library.rwkv_init_from_file.restype = ctypes.c_void_p

    def settings_for(self, work: Work) -> list[list[str]]:
        return [["chunks of", size] for size in (("16", "64", "256") if work.prompt else ("1",))]

    def rate(self, model: str, work: Work, threads: int, settings: list[str]) -> float:
        library, size = self._library, ctypes.c_size_t
        context = ctypes.c_void_p(library.rwkv_init_from_file(model.encode(), threads, 0))
        state = (ctypes.c_float * library.rwkv_get_state_len(context))()
        logits = (ctypes.c_float * library.rwkv_get_logits_len(context))()
        tokens = np.random.default_rng(0).integers(len(logits), size=work.prompt or work.generated)
        prompt = (ctypes.c_uint32 * len(tokens))(*tokens), size(len(tokens)), size(int(settings[1]))
        seconds = []
        for _ in range(work.repeats):
            library.rwkv_init_state(context, state)
            started = perf_counter()
            if work.prompt:
                library.rwkv_eval_sequence_in_chunks(context, *prompt, state, state, logits)
            for token in tokens[: work.generated].tolist():
                library.rwkv_eval(context, token, state, state, logits)
            seconds.append(perf_counter() - started)
        library.rwkv_free(context)
        return len(tokens) / median(seconds)


def peer_from(argument: str) -> Peer:
    name, _, path = argument.partition("=")
    if "batched-bench" in path:
        return LlamaBatchedBench(name, path)
    return (RwkvCpp if "librwkv" in path else LlamaBench)(name, path)
