"""The thread pool that runs a table of steps, without the GIL."""

import ctypes
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cpu.isa import Isa
from treadle.backends.cpu.jit import Kernel, Spec, load_kernels
from treadle.backends.cpu.layouts import CONTROL, LINE, STEP
from treadle.backends.cpu.memory import allocate
from treadle.backends.packing import round_up

Argument = NDArray[Any] | int | float | None
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
_LEAD, _FOLLOW = Spec("work_stealing.lead"), Spec("work_stealing.follow")


class Streams(NamedTuple):
    """Two adjacent halves of memory. A step's item reads `item_words` from each."""

    memory: NDArray[Any] | None = None
    items: int = 0
    item_words: int = 0


@dataclass(frozen=True)
class Step:
    """A row of the step table: one kernel, called for each of `count[0] * items` items.

    It starts once the step before has ended.
    """

    spec: Spec
    count: NDArray[np.int64]  # a cell that is set anew for each batch
    items: int = 1
    arguments: Mapping[str, Argument] = field(default_factory=dict)
    streams: Streams | None = None  # for threads to fetch while they wait in the steps before


class ThreadPool:
    """Threads that share out the items of each step, by work stealing.

    The calling thread leads. The others follow while work keeps coming, and then sleep.
    """

    def __init__(self, steps: Sequence[Step], isa: Isa, threads: int, scratch_words: int) -> None:
        kernels = load_kernels([*(step.spec for step in steps), _LEAD, _FOLLOW], isa, threads)
        table = allocate((len(steps), STEP.length), np.int64)
        upcoming = Streams()
        for row, step in zip(table[::-1], steps[::-1], strict=True):
            kernel = kernels[step.spec]
            head = map(_encode, (kernel.address, step.count, step.items, *upcoming))
            cells = [*head, *_bind(kernel, step.arguments)]
            row[: len(cells)] = cells
            upcoming = step.streams or upcoming
        self._control = allocate(CONTROL.claims + threads * LINE, np.int64)
        scratch = allocate((threads, round_up(scratch_words, 1024)), np.int32, huge=True)
        shared: dict[str, Argument] = {
            "table": table,
            "control": self._control,
            "threads": threads,
            "yielder": yielder(),
        }

        def call(spec: Spec, thread: int) -> Callable[[], None]:
            arguments = np.array(_bind(kernels[spec], shared))
            entry = _ENTRY(kernels[spec].address)
            bound = partial(entry, _encode(arguments), thread, _encode(scratch[thread]))
            bound.memory = arguments, shared, scratch, steps  # type: ignore[attr-defined]
            return bound

        self._lead = call(_LEAD, 0)
        self._followers = [_Follower(call(_FOLLOW, n), self._control) for n in range(1, threads)]
        self.close = weakref.finalize(self, _stop, self._followers, self._control)

    def run(self, first: int, last: int) -> None:
        """Run these steps. A follower that is late or descheduled loses its share to others."""
        self._control[CONTROL.first], self._control[CONTROL.last] = first, last
        for follower in self._followers:
            if follower.alarm.empty():
                follower.alarm.put(None)
        self._lead()


def single_call(spec: Spec, isa: Isa) -> Callable[..., None]:
    """`call(scratch, **arguments)` does a kernel's first item on this thread, without the GIL."""
    kernel = load_kernels([spec], isa)[spec]
    entry = _ENTRY(kernel.address)

    def call(scratch: NDArray[Any], **arguments: Argument) -> None:
        cells = np.array(_bind(kernel, arguments))
        entry(_encode(cells), 0, _encode(scratch))

    return call


class _Follower(threading.Thread):
    def __init__(self, follow: Callable[[], None], control: NDArray[np.int64]) -> None:
        super().__init__(name="treadle-cpu", daemon=True)
        self.alarm: SimpleQueue[None] = SimpleQueue()  # unlike an Event, safe against Ctrl-C
        self._follow, self._control = follow, control
        self.start()

    def run(self) -> None:
        while not self._control[CONTROL.closed]:
            self.alarm.get()
            self._follow()
        del self._follow


def _stop(followers: list[_Follower], control: NDArray[np.int64]) -> None:
    control[CONTROL.closed] = 1
    for follower in followers:
        follower.alarm.put(None)
        if follower is not threading.current_thread():  # the collector may run on any thread
            follower.join()


def _bind(kernel: Kernel, arguments: Mapping[str, Argument]) -> list[int]:
    """A kernel's cells. One named `x_stride` gets how many words apart the rows of `x` are."""
    names = [name for name in kernel.parameters if not name.endswith("_stride")]
    if arguments.keys() != set(names):
        raise TypeError(f"the kernel takes {names}, not {list(arguments)}")
    cells = {name: _encode(argument) for name, argument in arguments.items()}
    for name, argument in arguments.items():
        if isinstance(argument, np.ndarray):
            cells[f"{name}_stride"] = argument.strides[0] // 4
    return [cells.get(name, 0) for name in kernel.parameters]


def _encode(argument: Argument) -> int:
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    if isinstance(argument, float):
        return int(np.float64(argument).view(np.int64))
    return argument or 0


def yielder() -> int:
    """The address of the system call that offers the core to another thread."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
