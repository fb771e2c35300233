"""The endpoint /infill, with llama.cpp's request and response."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from treadle.engine.generation import Piece
from treadle.engine.infill import for_infill
from treadle.engine.job import Result
from treadle.server.bodies.base import Body, Items, also, refused
from treadle.server.bodies.generation import GenerationBody
from treadle.server.bodies.sampler_order import sampler_names
from treadle.server.work import Json, Work
from treadle.text.infill import InfillFormat, SourceFile

_FRAMING = 16  # more tokens than it takes to announce the other files


class ExtraFile(Body):
    filename: str = "tmp"
    text: str


class InfillBody(GenerationBody):
    """The text around the cursor, and other files of the project."""

    HAS_INFILL_SAMPLER: ClassVar[bool] = True

    input_prefix: str
    input_suffix: str
    input_extra: Items[ExtraFile] = Field([])
    prompt: str = ""  # the rest of the prefix
    n: Literal[1] = also("n", "n_cmpl", default=1)
    n_indent: int = Field(0, ge=0)
    t_max_predict_ms: int = 0
    logprobs: Annotated[Any, refused("use /v1/completions with suffix")] = None
    return_tokens: bool = False
    response_fields: Items[str] = Field([])


class InfillWork(Work[InfillBody]):
    """One request for the text between a prefix and a suffix."""

    ID_PREFIX = "infill-"

    def start(self) -> None:
        body, format = self.body, InfillFormat(self.llm.tokenizer)
        self._sampling = for_infill(
            body.sampling(None),
            format,
            min_indent=body.n_indent,
            max_seconds=body.t_max_predict_ms / 1000,
            only_when_sure="infill" in sampler_names(body.samplers),
        )
        self._prompt, self._written = self._fitting_prompt(format), 0
        # Editors ask for no tokens to have their context cached, but only a reply runs the prompt.
        limit = 1 if body.max_tokens == 0 else body.max_tokens
        self._submit(self._prompt, self._sampling, max_tokens=limit)

    def _fitting_prompt(self, format: InfillFormat) -> list[int]:
        """With as many of the last other files as leave room for the reply."""
        body, llm = self.body, self.llm
        prefix, suffix = body.input_prefix + body.prompt, body.input_suffix
        llm.check_size(len(prefix) + len(suffix))
        reply = llm.length // 4 if body.max_tokens is None else body.max_tokens
        room, files = llm.length - len(format.prompt(prefix, suffix)) - reply - _FRAMING, []
        for file in reversed(body.input_extra):
            files.append(format.file(SourceFile(file.filename, file.text)))
            if (room := room - len(files[-1])) < 0:
                files.pop()
                break
        self._is_truncated = len(files) < len(body.input_extra)
        return format.prompt(prefix, suffix, files[::-1])

    def whole(self, results: Sequence[Result]) -> Json:
        [result], pieces = results, self._wanted(list(self.requests[0]))
        part: Json = self._part(pieces) | ({} if self.body.return_tokens else {"tokens": []})
        return self._final(part, pieces, result)

    def events(self, index: int, pieces: Sequence[Piece], result: Result | None) -> list[Json]:
        events = [self._part(pieces)] if (pieces := self._wanted(pieces)) else []
        return [*events, self._final(self._part([]), pieces, result)] if result else events

    def _wanted(self, pieces: Sequence[Piece]) -> Sequence[Piece]:
        return pieces[: self.body.max_tokens]

    def _part(self, pieces: Sequence[Piece]) -> Json:
        self._written += len(pieces)
        return {
            "index": 0,
            "content": "".join(piece.text for piece in pieces),
            "tokens": [piece.token for piece in pieces],
            "stop": False,
            "tokens_predicted": self._written,
            "tokens_evaluated": len(self._prompt),
        }

    def _final(self, part: Json, pieces: Sequence[Piece], result: Result) -> Json:
        last = pieces[-1:]
        final: Json = part | {
            "stop": True,
            "model": self.model,
            "prompt": self.llm.tokenizer.decode(self._prompt),
            "has_new_line": "\n" in result.text,
            "truncated": self._is_truncated,
            "stop_type": self._stop_type(*last) if last else "limit",
            "stopping_word": "".join(piece.stop_string or "" for piece in last),
            "tokens_cached": result.cached_tokens,
            "timings": _timings(result),
        }
        # A field within another is named by its path, such as "timings/prompt_n".
        paths = final | {f"timings/{name}": value for name, value in final["timings"].items()}
        wanted = self.body.response_fields
        return {path: paths[path] for path in wanted if path in paths} if wanted else final

    def _stop_type(self, last: Piece) -> str:
        if last.stop_string:
            return "word"
        ends = self.llm.tokenizer.end_ids.union(self._sampling.stop_token_ids)
        return "eos" if last.token in ends else "limit"


def _timings(result: Result) -> Json:
    timings: Json = {"cache_n": result.cached_tokens}
    for phase, count, seconds in (
        ("prompt", result.prompt_tokens - result.cached_tokens, result.prompt_seconds),
        ("predicted", len(result.tokens), result.decode_seconds),
    ):
        timings[f"{phase}_n"], timings[f"{phase}_ms"] = count, 1000 * seconds
        timings[f"{phase}_per_token_ms"] = 1000 * seconds / count if count else 0
        timings[f"{phase}_per_second"] = count / seconds if seconds else 0
    return timings
