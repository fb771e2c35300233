"""The names by which requests choose a model or an adapter."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from treadle.errors import TreadleError
from treadle.models.pooling import Task, check_task
from treadle.options import USUAL_ADAPTER, LoadOptions, adapters_of
from treadle.server.errors import ApiError
from treadle.server.models.hosted import HostedModel


class Target(NamedTuple):
    """What a name stands for."""

    model: HostedModel
    lora: str | None = None


class Catalog:
    """The models that the server was given, with their adapters and aliases.

    A request's name is only ever looked up here, so it cannot lead to a file or to the hub.
    """

    def __init__(
        self, sources: Sequence[str], aliases: Sequence[tuple[str, str]], options: LoadOptions
    ) -> None:
        self._created = datetime.now(UTC).replace(microsecond=0)
        self.models = _models(sources, options)
        self._targets: dict[str, Target] = {}
        for model in self.models:
            self._add(model.name, Target(model))
        for lora in adapters_of(options.lora):
            if lora != USUAL_ADAPTER:
                self._add(lora, Target(self.models[0], lora))
        self._has_choice = len(self._targets) > 1
        self._as_given = dict(zip(sources, map(Target, self.models), strict=True))
        for alias, name in aliases:
            if not (target := self._find(name)):
                known = ", ".join(self._targets)
                raise TreadleError(f"--alias names {name!r}, which no -m gives; use {known}")
            self._add(alias, target)

    @property
    def names(self) -> list[str]:
        return list(self._targets)

    def choose(self, name: str | None, task: Task | None = None) -> tuple[str, Target]:
        """The name to answer under, and its target, which is refused unless it does the task."""
        name, target = self._choose(name, task)
        if task:
            check_task(target.model.task, task, name)
        return name, target

    def _choose(self, name: str | None, task: Task | None) -> tuple[str, Target]:
        """While there is only one, any name means it. No name means the first for the task."""
        if name and (target := self._find(name)):
            return name if name in self._targets else target.model.name, target
        if name and self._has_choice:
            message = f"there is no model {name!r:.60}; use {', '.join(self._targets)}"
            raise ApiError(404, message, code="model_not_found", param="model")
        first = next((model for model in self.models if model.task == task), self.models[0])
        return first.name, Target(first)

    def describe(self, asked: str) -> dict[str, Any]:
        """An entry of /v1/models, with the fields of both OpenAI's API and Anthropic's."""
        name, (model, _) = self.choose(asked)
        return {
            "id": name,
            "object": "model",
            "created": int(self._created.timestamp()),
            "owned_by": "treadle",
            "max_model_len": model.length,
            "task": model.task,
            "is_loaded": model.llm is not None,
            "type": "model",
            "display_name": name,
            "created_at": self._created.isoformat(),
            "lifecycle": "active",
            "max_input_tokens": model.length,
        }

    def _find(self, name: str) -> Target | None:
        return self._targets.get(name) or self._as_given.get(name)

    def _add(self, name: str, target: Target) -> None:
        if self._targets.setdefault(name, target) != target:
            raise TreadleError(f"{name!r} names two models, adapters or aliases; rename one")


def _models(sources: Sequence[str], options: LoadOptions) -> list[HostedModel]:
    """A file or folder is called by its last part, unless two would then have the same name."""
    if not sources:
        raise TreadleError("no model was given; name a hub id, folder or file with -m")
    if options.lora and len(sources) > 1:
        raise TreadleError("an adapter fits one model; leave out --lora, or give one -m")
    if len(set(sources)) < len(sources):
        raise TreadleError("-m gives a model twice; give it once, and use --alias for more names")
    # As a path, a folder that goes missing later is not taken for a hub id.
    paths = {each: Path(each) for each in sources if each and Path(each).exists()}
    names = {each: path.name or path.resolve().name for each, path in paths.items()}
    counts = Counter(names.get(each, each) for each in sources)
    unique = {each: name for each, name in names.items() if counts[name] == 1}
    return [HostedModel(unique.get(each, each), paths.get(each, each), options) for each in sources]
