"""Turning whatever torch, Triton or the driver raises into one line. It imports none of them."""

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.errors import DeviceError, TreadleError

_CAUSE_CHARACTERS = 160


def gpu_failure(action: str, error: BaseException, remedy: str = "") -> DeviceError:
    """The error to raise when the GPU could not do the action, as in "load the model"."""
    # The compiler wraps an error once for each function that it was in, and quotes their source.
    while type(error).__name__ == "CompilationError" and error.__cause__:
        error = error.__cause__
    text = str(getattr(error, "error_message", None) or error)
    if "out of memory" in text:
        remedy = "close other programs that use it, lower --cache-size or --chunk-size"
    cause = " ".join(f"{type(error).__name__}: {text}".split())[:_CAUSE_CHARACTERS]
    remedies = f"{remedy}, or use --device cpu" if remedy else "use --device cpu"
    return DeviceError(f"the GPU cannot {action} ({cause}); {remedies}")


@contextmanager
def gpu_failures(action: str, remedy: str = "") -> Iterator[None]:
    """A context manager or decorator that raises any library's failure as a `gpu_failure`."""
    try:
        yield
    except (TreadleError, MemoryError):  # the latter is the host's memory
        raise
    except Exception as error:
        raise gpu_failure(action, error, remedy) from error
