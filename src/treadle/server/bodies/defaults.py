"""The server's own defaults, for what a request leaves unsaid."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from treadle.server.bodies.base import Body
from treadle.server.bodies.chat import Conversation

_B = TypeVar("_B", bound=Body)


class Defaults(NamedTuple):
    """They come before the model's own defaults, and after all that a request sends."""

    fields: Mapping[str, Any]  # of `Sampling`, and `max_tokens`
    variables: Mapping[str, Any]  # of the chat template

    def applied(self, body: _B) -> _B:
        unsaid = type(body).model_fields.keys() - body.model_fields_set
        update = {name: value for name, value in self.fields.items() if name in unsaid}
        if self.variables and isinstance(body, Conversation):
            usual = dict(self.variables)
            if body.decides_thinking:
                usual.pop("enable_thinking", None)
            update["template_vars"] = usual | body.variables
        return body.model_copy(update=update)
