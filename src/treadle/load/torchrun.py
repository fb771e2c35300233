"""What torchrun tells the processes that it starts, and the store where they rendezvous."""

import json
import os
from datetime import timedelta
from functools import cache
from importlib.util import find_spec
from typing import Any

from treadle.errors import TreadleError
from treadle.options import LoadOptions

_RENDEZVOUS_TIMEOUT = timedelta(minutes=30)  # a host may be downloading the model


def is_in_use(options: LoadOptions) -> bool:
    return bool(options.tensor_parallel) and "TORCHELASTIC_RUN_ID" in os.environ and ranks() > 1


def is_follower(options: LoadOptions) -> bool:
    return is_in_use(options) and rank() > 0


def rank() -> int:
    return int(os.environ["RANK"])


def ranks() -> int:
    return int(os.environ["WORLD_SIZE"])


def local_place() -> tuple[int, int]:
    """This process's number on its host, and how many are there."""
    return int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])


def leader_host() -> str:
    return os.environ["MASTER_ADDR"]


def distributed() -> Any:
    if not find_spec("torch"):
        raise TreadleError("gloo and NCCL need torch; install treadle with its `distributed` extra")
    import torch.distributed

    return torch.distributed


@cache
def store() -> Any:
    """The key-value store that all hosts' processes share."""
    shared, _, _ = next(distributed().rendezvous("env://", timeout=_RENDEZVOUS_TIMEOUT))
    return distributed().PrefixStore(f"treadle {os.getenv('TORCHELASTIC_RESTART_COUNT')}", shared)


def post(key: str, value: Any) -> None:
    store().set(key, json.dumps(value))


def is_posted(key: str) -> bool:
    return bool(store().check([key]))


def wait_for(key: str) -> Any:
    try:
        return json.loads(store().get(key))
    except RuntimeError as error:
        raise TreadleError(
            f"no {key} came from the other hosts ({error!s:.100}); see what they printed"
        ) from error
