"""The inputs of embedding models and rerankers: texts and pairs as token ids, within a length."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.errors import TooLongError, TreadleError
from treadle.text.chat.images import NO_IMAGES
from treadle.text.chat.markers import new_flag
from treadle.text.chat.templates import ChatTemplates, Guard
from treadle.text.tokenizer import CHARACTERS_PER_TOKEN, Tokenizer

_SLAB_CHARACTERS = 1 << 18  # tokenized together, by all cores; the library needs 100 bytes for each
# A text is first tokenized as far as this many characters for each token that fits. Its tokens
# there are those of the whole text, but for the last few.
_USUAL_CHARACTERS, _UNSURE_TOKENS = 8, 128
# What Qwen3's rerankers were trained on. Their first release says so only in its model card.
QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
QWEN_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    f"<|im_start|>user\n<Instruct>: {QWEN_INSTRUCTION}\n<Query>: {{query}}\n<Document>: "
    "{document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_FIELD = re.compile(r"\{(query|document|prompt)\}")


class PooledInput(NamedTuple):
    """The tokens that one result is pooled from."""

    tokens: NDArray[np.int32]
    prompt_end: int = 0  # where the text starts, if a prompt comes before it
    second_start: int | None = None  # where the tokens of type 1 start, in a pair that has them


class PooledInputs:
    """Makes the inputs of one call. One that is too long is cut, or else refused by its index."""

    def __init__(
        self, tokenizer: Tokenizer, length: int, truncates: bool, lowercases: bool = False
    ) -> None:
        self._tokenizer, self._length = tokenizer, length
        self._truncates, self._lowercases = truncates, lowercases

    def texts(self, texts: Sequence[str], prompt: str) -> list[PooledInput]:
        """Each text after the prompt, between the model's special tokens."""
        before, _, after, _ = self._tokenizer.framing
        [own], room = self._encode([prompt]), self._room(len(before) + len(after))
        prompt_end = len(before) + len(own) if prompt else 0
        inputs = []
        for index, ids in enumerate(self._encode(texts, prompt)):
            self._check(len(ids) > room, f"text {index}")
            if not (tokens := [*before, *ids[:room], *after]):
                raise TreadleError(f"text {index} is empty; this model needs at least one token")
            inputs.append(PooledInput(np.array(tokens, np.int32), prompt_end))
        return inputs

    def pairs(self, query: str, documents: Sequence[str], prompt: str) -> list[PooledInput]:
        """A cross-encoder's inputs. As in transformers, the longer of a pair is cut first."""
        before, between, after, has_types = self._tokenizer.framing
        [asked] = self._encode([query], prompt)
        room, inputs = self._room(len(before) + len(between) + len(after)), []
        for index, ids in enumerate(self._encode(documents)):
            self._check(len(asked) + len(ids) > room, f"document {index}, with the query,")
            half = room // 2 if len(asked) <= len(ids) else room - room // 2
            kept = asked[: max(room - len(ids), half)]
            first = [*before, *kept, *between]
            tokens = np.array([*first, *ids[: room - len(kept)], *after], np.int32)
            inputs.append(PooledInput(tokens, second_start=len(first) if has_types else None))
        return inputs

    def questions(
        self, template: str, query: str, documents: Sequence[str], prompt: str
    ) -> list[PooledInput]:
        """A language model's inputs, from `rerank_template`. Only a document's end is cut."""
        most = self._length * CHARACTERS_PER_TOKEN
        head, _, tail = template.rpartition("{document}")

        def encode(part: str, document: str = "") -> list[int]:
            fields = {"query": query[:most], "document": document[:most], "prompt": prompt[:most]}

            def render(guard: Guard) -> str:
                safe = guard({"role": "user", **fields})
                return _FIELD.sub(lambda field: safe[field[1]], part)

            return self._tokenizer.encode_rendered(render, NO_IMAGES)

        ending, inputs = encode(tail), []
        self._room(len(encode(head)) + len(ending), "the query, in the model's template, leaves")
        for index, document in enumerate(documents):
            tokens = encode(template, document)
            is_long = len(tokens) > self._length
            self._check(is_long or len(document) > most, f"document {index}, with the query,")
            tokens = tokens[: self._length - len(ending)] + ending if is_long else tokens
            inputs.append(PooledInput(np.array(tokens, np.int32)))
        return inputs

    def _encode(self, texts: Sequence[str], prompt: str = "") -> Iterator[list[int]]:
        """Each text's ids. Those of one that cannot fit may end early, once that is plain."""
        enough = self._length + _UNSURE_TOKENS
        for slab in _slabs(texts, enough * _USUAL_CHARACTERS):
            heads = [self._head(prompt, text, enough * _USUAL_CHARACTERS) for text in slab]
            for text, ids in zip(slab, self._tokenizer.encode_all(heads), strict=True):
                reach = enough * _USUAL_CHARACTERS
                while len(ids) < enough and reach < len(prompt) + len(text):
                    reach *= _USUAL_CHARACTERS
                    [ids] = self._tokenizer.encode_all([self._head(prompt, text, reach)])
                yield ids

    def _head(self, prompt: str, text: str, characters: int) -> str:
        head = (prompt[:characters] + text[:characters])[:characters]
        return head.lower() if self._lowercases else head

    def _room(self, taken: int, what: str = "the model's special tokens leave") -> int:
        if taken >= self._length:
            raise TooLongError(f"{what} no room within {self._length} tokens; raise --length")
        return self._length - taken

    def _check(self, is_too_long: bool, what: str) -> None:
        if is_too_long and not self._truncates:
            raise too_long(what, self._length)


def too_long(what: str, length: int) -> TooLongError:
    return TooLongError(
        f"{what} is too long for the limit of {length} tokens; shorten it, or set truncate"
    )


def rerank_template(tokenizer: Tokenizer, has_prompt: bool) -> str | None:
    """How a language model is asked about `{query}` and `{document}`, under any `{prompt}`."""
    chat = tokenizer.chat
    if not chat.rerank and _has_both(rendered := _rendered_pair(chat, has_prompt)):
        return rendered
    is_qwen = all(tokenizer.find(name) is not None for name in ("<|im_start|>", "<think>"))
    if not (template := chat.rerank or (QWEN_TEMPLATE if is_qwen else None)):
        return None
    if not _has_both(template):
        raise TreadleError("the GGUF's rerank template lacks {query} or {document}; convert again")
    is_known = QWEN_INSTRUCTION in template
    place = (QWEN_INSTRUCTION, "{prompt}") if is_known else ("{query}", "{prompt}{query}")
    return template.replace(*place) if has_prompt else template


def _rendered_pair(chat: ChatTemplates, has_prompt: bool) -> str:
    """What a template of sentence-transformers, which knows their roles, makes of the fields."""
    if not all(
        re.search(f"[\"']{role}[\"']", chat.default or "") for role in ("query", "document")
    ):
        return ""
    roles, flag = {"system": "prompt"} if has_prompt else {}, new_flag()
    roles |= {"query": "query", "document": "document"}
    messages = [{"role": role, "content": f"{flag}{name}{flag}"} for role, name in roles.items()]
    text = chat.render_as_given(messages, None, {"add_generation_prompt": True})
    return re.sub(rf"{flag}([a-z]+){flag}", r"{\1}", text)


def _has_both(template: str) -> bool:
    return "{query}" in template and "{document}" in template


def _slabs(texts: Sequence[str], longest: int) -> Iterator[list[str]]:
    slab, size = [], 0
    for text in texts:
        slab.append(text)
        if (size := size + min(len(text), longest) + 100) > _SLAB_CHARACTERS:
            yield slab
            slab, size = [], 0
    if slab:
        yield slab
