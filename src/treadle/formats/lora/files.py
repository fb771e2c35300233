"""The files of LoRA adapters: PEFT's folders, and the `.pth` files of RWKV's trainers."""

import hashlib
import math
import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import SandboxError, TreadleError
from treadle.formats import pytorch, safetensors
from treadle.formats.hub import Wanted, find
from treadle.formats.transforms import renamed, transposed
from treadle.graph.adapters import LowRank
from treadle.util.files import damaged, read_json
from treadle.weights import StoredMatrix

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # the first is preferred
MERGE = "merge the adapter into its model (with PEFT's merge_and_unload), and load that"

_WITH_ALPHA = re.compile(r"(?P<file>.+\.pth):(?P<alpha>\d{1,9}(\.\d+)?)")
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<table>embedding_)?(?P<side>[AB])(\.weight)?")
_WRAPPERS = {r"^base_model\.model\.": "", r"\.base_layer\.": ".", r"(?<=_[AB])\.default\b": ""}
_LARGEST = float(np.finfo(np.float16).max)
# Settings that are followed here, that the tensors show, or that count only in training. Any other
# that is on may change the maths.
_KNOWN_SETTINGS = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("fan_in_fan_out", "ensure_weight_tying", "init_lora_weights", "eva_config", "lora_dropout"),
    *("loftq_config", "corda_config", "lora_ga_config", "astra_config", "qalora_group_size"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "merge_weights", "megatron_config", "megatron_core", "runtime_config"),
}
# Others, such as PiSSA and LoftQ, change the model's own weights before training.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")

_Scales = Callable[[dict[str, int]], dict[str, float]]  # from each module's rank to its scale


@dataclass(frozen=True)
class AdapterFile:
    """A LoRA adapter as its files have it, with the names of the model that it was trained on."""

    path: Path
    updates: dict[str, LowRank]
    whole: dict[str, StoredMatrix]  # tensors that are saved in full
    fingerprint: str

    def unfit(
        self, problem: str, remedy: str = "use the model that it was made for"
    ) -> TreadleError:
        """The error for an adapter that does not fit the model."""
        return _refusal(self.path, problem, remedy)


def _refusal(path: Path, problem: str, remedy: str = MERGE) -> TreadleError:
    return TreadleError(f"the adapter {path} {problem}; {remedy}")


def locate_adapter(source: str | Path) -> Path:
    """An adapter's folder or file, downloaded if need be. A hub id's tag names one of those."""
    return find(source, "adapter", _adapter_files)


def _adapter_files(repo: str, names: list[str], tag: str) -> Wanted:
    folder = f"{tag}/" if tag else ""
    for weights in (tag, *(folder + name for name in ADAPTER_WEIGHTS)):
        if weights in names:
            config = Path(weights).with_name(ADAPTER_CONFIG).as_posix()
            return Wanted(weights, [weights] if weights.endswith(".pth") else [weights, config])
    raise TreadleError(
        f"{repo} has no adapter {f'at {tag}' if tag else 'at its top'}; name the adapter's "
        f"folder or .pth file, as in {repo}:FOLDER"
    )


def open_adapter(source: str | Path) -> AdapterFile:
    """The adapter at a folder, a file in it, a hub id or `FILE.pth:ALPHA`."""
    if given := _WITH_ALPHA.fullmatch(str(source)):
        alpha, path = float(given["alpha"]), locate_adapter(given["file"])
        return _read(path, lambda ranks: {module: alpha / rank for module, rank in ranks.items()})
    path = locate_adapter(source)
    if path.suffix == ".pth":
        remedy = f"add the lora_alpha that it was trained with, as in {path.name}:32"
        raise _refusal(path, "does not record its alpha", remedy)
    folder = path if path.is_dir() else path.parent
    if not (folder / ADAPTER_CONFIG).exists():
        raise _refusal(path, f"has no {ADAPTER_CONFIG}", "give a folder that PEFT saved")
    if path in (folder, folder / ADAPTER_CONFIG):
        files = [folder / name for name in ADAPTER_WEIGHTS]
        path = next(filter(Path.exists, files), files[0])
    return _read(path, _peft_scales(folder / ADAPTER_CONFIG))


def _peft_scales(path: Path) -> _Scales:
    """The scales that a PEFT config gives, once it is checked."""
    config = read_json(path)
    unsupported = [name for name in config if config[name] and name not in _KNOWN_SETTINGS]
    if config.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
        unsupported.insert(0, "init_lora_weights")
    if config.get("peft_type") != "LORA":
        unsupported.insert(0, "peft_type")
    if unsupported:
        name = unsupported[0]
        raise _refusal(path, f"sets {name} to {config.get(name)!r:.60}, which is not supported")

    def setting(name: str, exceptions: str, modules: list[str]) -> dict[str, float]:
        own = _by_pattern(path, exceptions, config.get(exceptions) or {}, modules)
        values: dict[str, Any] = {module: own.get(module, config.get(name)) for module in modules}
        for module, value in values.items():
            if type(value) not in (int, float) or not abs(value) < 1e9:
                raise damaged(path, f"its {name} for {module} is {value!r:.40}")
        return values

    def scales(ranks: dict[str, int]) -> dict[str, float]:
        for module, stated in setting("r", "rank_pattern", list(ranks)).items():
            if stated != (rank := ranks[module]):
                problem = f"it gives {module} a rank of {stated:g}, and the tensors {rank}"
                raise damaged(path, problem)
        divisor = math.sqrt if config.get("use_rslora") else float
        alphas = setting("lora_alpha", "alpha_pattern", list(ranks))
        return {module: alphas[module] / divisor(rank) for module, rank in ranks.items()}

    return scales


def _by_pattern(path: Path, name: str, patterns: Any, modules: list[str]) -> dict[str, Any]:
    """For each module whose name ends in one of the patterns, the value of the first such."""
    if not isinstance(patterns, dict):
        raise damaged(path, f"its {name} is malformed")
    if not patterns:
        return {}
    from treadle.sandbox.fork_server import ForkServer, RefusedError, Sandbox  # few adapters do

    server = ForkServer("treadle.sandbox.patterns:PatternMatcher")
    with closing(server), closing(Sandbox(server)) as sandbox:
        try:
            sandbox.prepare(("compile", [[rf"(.*\.)?({key})" for key in patterns]]))
            matches = zip(modules, sandbox.call("first_matches", modules), strict=True)
        except (RefusedError, SandboxError) as error:
            raise damaged(path, f"its {name} is malformed ({error})") from error
    values = list(patterns.values())
    return {module: values[index] for module, index in matches if index is not None}


def _read(path: Path, scales_of: _Scales) -> AdapterFile:
    if path.suffix == ".safetensors":
        tensors = {name: t.as_matrix() for name, t in safetensors.read_header(path)[1].items()}
    else:
        tensors = pytorch.read_tensors(path)
    pairs: dict[str, dict[str, StoredMatrix]] = {}
    whole = {}
    for name, tensor in renamed(tensors, _WRAPPERS).items():
        if not (factor := _FACTOR.fullmatch(name)):
            whole[name] = tensor
            continue
        is_table = factor["table"] and factor["side"] == "A"
        sides = pairs.setdefault(factor["module"], {})
        sides[factor["side"]] = transposed(tensor) if is_table else tensor

    for module, sides in pairs.items():
        if len(sides) < 2:
            raise damaged(path, f"{module} has only one of lora_A and lora_B")
    scales = scales_of({module: sides["B"].shape[1] for module, sides in pairs.items()})
    updates = {
        f"{module}.weight": LowRank(sides["A"], sides["B"], scales[module])
        for module, sides in pairs.items()
    }
    return AdapterFile(path, updates, whole, _checked_digest(path, updates, whole))


def _checked_digest(path: Path, updates: dict[str, LowRank], whole: dict[str, StoredMatrix]) -> str:
    """A hash of the adapter's numbers, which are checked on the way.

    One that is not finite would get past the masks, and spoil other adapters' rows.
    """
    parts = [(name, tensor, 1.0) for name, tensor in whole.items()]
    for name, update in updates.items():
        parts += (name, update.down, 1.0), (name, update.up, update.scale)
    digest = hashlib.sha256()
    for name, tensor, scale in sorted(parts, key=lambda part: part[0]):
        digest.update(f"{name} {scale}".encode(errors="replace"))
        for start in range(0, tensor.shape[0], 4096):
            values = tensor.read(start, min(start + 4096, tensor.shape[0])).dequantize()
            if not float(np.abs(values).max()) * abs(scale) <= _LARGEST:
                problem = f"has numbers for {name} that are huge or not finite"
                raise _refusal(path, problem, "use a checkpoint from before its training diverged")
            digest.update(values.tobytes())
        tensor.release()
    return digest.hexdigest()
