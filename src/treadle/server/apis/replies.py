"""The one chat path: what chat completions, responses and messages have in common."""

import json
from collections.abc import Sequence

from treadle.engine.chat import Chat, ToolChoice
from treadle.engine.generation import Piece
from treadle.engine.sampling.params import Sampling
from treadle.llm import LLM
from treadle.server.bodies.chat import ChatBody, Conversation
from treadle.server.errors import unsupported
from treadle.server.work import Json, Work
from treadle.text.chat.reply import Reply
from treadle.text.chat.tools.formats import CallDelta
from treadle.text.chat_turn import ReplyReader


def chat_of(
    body: Conversation, llm: LLM, sampling: Sampling | None = None, choice: ToolChoice | None = None
) -> Chat:
    llm.check_size(body.characters)
    if body.documents and "documents" not in llm.tokenizer.chat.source(bool(body.offered_tools)):
        raise unsupported("documents with this chat template", "put their text in a message")
    messages = [message.for_template() for message in body.messages]
    tools = [tool.for_template() for tool in body.offered_tools]
    return Chat(llm.tokenizer, messages, sampling, tools, choice, body.variables)


class ReplyProgress:
    """Reads one reply for a client, and counts its reasoning and its calls."""

    def __init__(self, reader: ReplyReader, body: ChatBody) -> None:
        self._reader, self._body = reader, body
        self.calls = 0  # that are complete
        self.reasoning_tokens = 0
        self._numbers: dict[int, int] = {}  # the client's number for each call that it has seen

    def read(self, pieces: Sequence[Piece], is_last: bool) -> Reply:
        """What is new, with calls as deltas. A broken call has them only if a stream began it."""
        reply = self._reader.read(pieces, is_last)
        self.reasoning_tokens += sum(piece.is_reasoning for piece in pieces)
        deltas = reply.call_deltas
        if not self._body.stream:
            deltas = [
                CallDelta(number, call.name, json.dumps(call.arguments, ensure_ascii=False), "done")
                for number, call in enumerate(reply.tool_calls)
            ]
        shown = []
        for delta in deltas:
            is_never_seen = delta.status == "broken" and delta.number not in self._numbers
            if not is_never_seen and (self._body.parallel_tool_calls or not self.calls):
                number = self._numbers.setdefault(delta.number, len(self._numbers))
                shown.append(delta._replace(number=number))
                self.calls += delta.status == "done"
        return Reply(reply.reasoning, reply.text, call_deltas=shown)


class ReplyWork(Work[ChatBody]):
    """One request for the assistant's next reply, in any of the APIs."""

    def start(self) -> None:
        body = self.body
        sampling = body.sampling(body.top_logprobs if body.logprobs else None)
        choice = ToolChoice(body.is_call_required, body.chosen_tool, body.parallel_tool_calls)
        chat = chat_of(body, self.llm, sampling, choice)
        self._prompt_tokens = len(chat.turn.prompt)
        self._progress = [ReplyProgress(chat.turn.reader(), body) for _ in range(body.n)]
        self._submit(chat.turn.prompt, chat.sampling, max_tokens=body.max_tokens)

    @property
    def _reasoning_tokens(self) -> int:
        return sum(each.reasoning_tokens for each in self._progress)

    def _logprobs(self, pieces: Sequence[Piece]) -> list[Json]:
        """OpenAI's entries for the answer's tokens."""

        def entry(token: int, logprob: float) -> Json:
            text, spelled = self._spelled(token)
            return {"token": text, "logprob": logprob, "bytes": list(spelled)}

        special = self.llm.tokenizer.special_ids
        return [
            entry(piece.token, piece.logprobs.chosen)
            | {"top_logprobs": [entry(*each) for each in piece.logprobs.top]}
            for piece in pieces
            if piece.logprobs and not piece.is_reasoning and piece.token not in special
        ]
