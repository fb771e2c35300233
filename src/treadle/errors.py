"""The exceptions that treadle raises on purpose."""


class TreadleError(Exception):
    """A refusal. Its message is one line that names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        # Messages quote libraries and files, whose text may span lines.
        super().__init__(" ".join(line.strip() for line in message.splitlines()))


class TooLongError(TreadleError):
    """The prompt does not fit."""


class SandboxError(TreadleError):
    """A template or a grammar was stopped: it passed a limit, or its request was cancelled."""


class HostError(TreadleError):
    """The machine or its software failed, through no fault of the request."""


class DeviceError(HostError):
    """The GPU or its software failed."""


def closed() -> TreadleError:
    return TreadleError("the model is closed; load it again")
