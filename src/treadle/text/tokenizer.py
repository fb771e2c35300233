"""Text to token ids and back, whichever file the vocabulary came from."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from numbers import Integral
from typing import Any, NamedTuple

from treadle.errors import TreadleError
from treadle.text.chat.images import NO_IMAGES, ChatImages
from treadle.text.chat.markers import Markers, new_flag
from treadle.text.chat.reasoning import REASONING_TAGS
from treadle.text.chat.templates import ChatTemplates, Guard, prepared
from treadle.text.placeholders import ImageFormat, Placeholder
from treadle.text.vocabulary import Vocabulary, refusing

CHARACTERS_PER_TOKEN = 64  # a text with more than this for each place is not even tokenized
_LONER = "\N{SNOWMAN}"
_AUTHORS = ("system", "developer", "assistant")


class Framing(NamedTuple):
    """The special tokens that an embedding model puts around a text, or around a pair of texts."""

    before: Sequence[int] = ()
    between: Sequence[int] = ()
    after: Sequence[int] = ()
    has_types: bool = False  # whether the second text, and what follows it, are of token type 1


class Tokenizer:
    """A model's tokenizer. `size` is one past its highest id; `end_ids` each end a reply."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        chat: ChatTemplates,
        *,
        bos_id: int | None,
        expects_bos: bool,
        end_ids: frozenset[int],
        infill_ids: Mapping[str, int] | None = None,
        framing: Framing | None = None,
    ) -> None:
        """`infill_ids` are the fill-in-the-middle tokens that a GGUF names, by its words."""
        self.size = vocabulary.size
        self.special_ids = vocabulary.special_ids
        self.adds_space = vocabulary.adds_space
        self.bos_id = bos_id
        self.end_ids = end_ids
        self.infill_ids = infill_ids or {}
        self.framing = framing or Framing()
        self._expects_bos = expects_bos and bos_id is not None
        self._vocabulary = vocabulary
        self.chat = chat
        self.chat_images: Callable[[], ChatImages] = lambda: NO_IMAGES  # for each new chat
        # Spelling tokens as they are met keeps a pass over the whole vocabulary out of start-up.
        self._token_bytes = cache(vocabulary.token_bytes)
        self._alphabetical: list[int] = []
        self._special_in: dict[str, dict[str, int]] = {}

    def encode(
        self, text: str, add_bos: bool | None = None, *, continues: bool = False
    ) -> list[int]:
        """The ids of `text`, after one BOS if `add_bos` says so or, by default, the model does.

        Text that `continues` other text gets no BOS by default, and no leading space.
        """
        if not isinstance(text, str):
            raise TreadleError(f"cannot tokenize a {type(text).__name__}; pass a string")
        with refusing("cannot tokenize the text", "remove the characters at fault"):
            text.encode()  # Names a lone surrogate, which the libraries report obscurely.
            ids = self._encode_mid_text(text) if continues else self._vocabulary.encode(text)
        if not (self._expects_bos and not continues if add_bos is None else add_bos):
            return ids
        if self.bos_id is None:
            raise TreadleError("this model has no BOS token; leave add_bos unset")
        return ids if ids[:1] == [self.bos_id] else [self.bos_id, *ids]

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of many texts, each with no BOS. This may use all cores."""
        with refusing("cannot tokenize a text", "remove the characters at fault"):
            "".join(texts).encode()
            return self._vocabulary.encode_all(texts)

    def _encode_mid_text(self, text: str) -> list[int]:
        encode = self._vocabulary.encode
        if self.adds_space:  # Let a character that joins no other take the space.
            anchor, ids = encode(_LONER), encode(_LONER + text)
            if ids[: len(anchor)] == anchor:
                return ids[len(anchor) :]
        return encode(text)

    def use_template(self, source: str) -> None:
        """Render all chats with this Jinja template instead of the model's own."""
        self.chat = replace(self.chat, default=source, tool_use=None)
        for derived in "_all_markers", "_foreign_markers":
            vars(self).pop(derived, None)

    def use_images(self, format: ImageFormat | None, why_no_format: str) -> None:
        """Have chats hold images in this format, or refuse them for this reason."""
        self.chat_images = partial(ChatImages, format, why_no_format)

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        **template_variables: Any,
    ) -> list[int]:
        """The ids of a conversation, up to where the assistant's next reply begins.

        Only the template makes special tokens. Their spellings in its inputs stay text.
        """
        images = self.chat_images()
        marked = prepared(images.marked(messages))

        def render(guard: Guard) -> str:
            rest = tools, template_variables, guard
            return images.render(lambda given: self.chat.render(given, *rest), marked)

        return self.encode_rendered(render, images)

    def encode_rendered(self, render: Callable[[Guard], str], images: ChatImages) -> list[int]:
        """The ids of what a template renders, given the guard that its inputs have to pass."""
        flag = new_flag()
        try:
            with refusing("the chat cannot be read", "nest its data less deeply"):
                rendered = render(partial(self._flagged, flag))
        except TreadleError as error:  # a template may quote its input
            raise type(error)(str(error).replace(flag, "")) from error
        ids: list[int] = []  # a template writes the BOS if the model wants one
        for part in images.expanded(rendered):
            if isinstance(part, Placeholder):
                ids += [part] * len(part.rows)
            else:
                ids += self.encode_runs(self._all_markers.runs(part, flag), continues=bool(ids))
        return ids

    def encode_runs(self, runs: Sequence[str], continues: bool = False) -> list[int]:
        """The ids of one text, with no BOS, and with no token that spans two of its runs."""
        ids = self.encode(runs[0], add_bos=False, continues=continues)
        for run in runs[1:]:
            ids += self.encode(run, continues=True)
        return ids

    def _flagged(self, flag: str, data: Any) -> Any:
        is_input = isinstance(data, dict) and data.get("role", "system") not in _AUTHORS
        return (self._all_markers if is_input else self._foreign_markers).flagged(data, flag)

    @cached_property
    def _all_markers(self) -> Markers:
        """The tokens that structure a chat, which some vocabularies do not call special."""
        templates = f"{self.chat.default} {self.chat.tool_use}"
        added = (self.decode([token]) for token in self._vocabulary.added_ids)
        return Markers(
            [*self._special_spellings, *(each for each in added if each in templates)], templates
        )

    @cached_property
    def _foreign_markers(self) -> Markers:
        """The same less the tags of reasoning and calls, which replies may well hold."""
        tags = self.chat.replies.own_tags | REASONING_TAGS
        known = " ".join([f"{self.chat.default} {self.chat.tool_use}", *tags])
        return Markers(self._special_spellings.keys() - tags, known)

    @cached_property
    def _special_spellings(self) -> dict[str, int]:
        return {text: token for token in self.special_ids if (text := self.decode([token]))}

    def find(self, piece: str) -> int | None:
        """The id of the token with this name in the vocabulary."""
        return self._vocabulary.find(piece)

    def special_in(self, markup: str) -> dict[str, int]:
        """The ids of the special tokens that are spelled in a format's markup."""
        if markup not in self._special_in:
            found = (each for each in self._special_spellings.items() if each[0] in markup)
            self._special_in[markup] = dict(found)
        return self._special_in[markup]

    def decode(self, ids: Iterable[int], *, special: bool = True) -> str:
        """The text of `ids`, with special tokens spelled out unless `special` is false."""
        if not isinstance(ids, Iterable):
            raise TreadleError(f"cannot decode {ids!r:.60}; pass a list of token ids")
        spelled = b"".join(self.token_bytes(token, special=special) for token in ids)
        text = spelled.decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space else text

    def token_bytes(self, token: int, *, special: bool = True) -> bytes:
        """What one token spells in mid-text. It may be only part of a character."""
        if isinstance(token, Placeholder):
            return b""
        if not isinstance(token, (int, Integral)) or not 0 <= token < self.size:
            raise TreadleError(f"{token!r} is not a token id; use one from 0 to {self.size - 1}")
        return self._token_bytes(int(token)) if special or token not in self.special_ids else b""

    def starting_with(self, prefix: bytes) -> list[int]:
        """The tokens, special ones aside, whose bytes begin with these."""
        tokens, spell = self.sort_spellings(), self.spellings.__getitem__
        first = end = bisect_left(tokens, prefix, key=spell)
        while end < len(tokens) and spell(tokens[end]).startswith(prefix):
            end += 1
        return tokens[first:end]

    @cached_property
    def spellings(self) -> list[bytes]:
        return list(map(self._vocabulary.token_bytes, range(self.size)))

    def sort_spellings(self) -> list[int]:
        """The tokens, special ones aside, in the order of their bytes. The first call is slow."""
        if not self._alphabetical:
            plain = (token for token in range(self.size) if token not in self.special_ids)
            self._alphabetical = sorted(plain, key=self.spellings.__getitem__)
        return self._alphabetical
