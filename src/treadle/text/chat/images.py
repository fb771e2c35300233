"""A chat's images, on their way through its template.

Each becomes a mark in its message's text, so that repairs move it with that text. Marks hold a
random number, so nobody can type one.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from treadle.errors import TreadleError
from treadle.text.chat.markers import new_flag
from treadle.text.placeholders import ImageFormat, Placeholder, PromptImage
from treadle.util.images import ImageData

MAX_IMAGES = 500
USE_IMAGE_PARTS = "put {'type': 'image', 'image': ...} among the parts of a message's content"

Message = dict[str, Any]

_SOURCE_KEYS = "image", "path", "url"  # as transformers has them


class ChatImages:
    """The images of one chat, and the marks that stand for them."""

    def __init__(self, format: ImageFormat | None, why_no_format: str) -> None:
        self._format, self._why_no_format = format, why_no_format
        self._flag = new_flag()
        self._images: list[PromptImage] = []

    def __len__(self) -> int:
        return len(self._images)

    def marked(self, messages: Any) -> Any:
        """The messages with a mark for each image part. What is malformed is left for others."""
        if not isinstance(messages, list | tuple):
            return messages
        if any(isinstance(each, Mapping) and each.get("images") for each in messages):  # as Ollama
            raise TreadleError(f"a message's key 'images' is not read; {USE_IMAGE_PARTS}")
        return [
            {**each, "content": self._marked_parts(each["content"])}
            if isinstance(each, Mapping) and isinstance(each.get("content"), list | tuple)
            else each
            for each in messages
        ]

    def with_texts(self, text: str, replacement: Callable[[], str]) -> str:
        """A marked text, with a replacement for each stretch between its marks."""
        pieces = text.split(self._flag)
        pieces[::2] = [piece and replacement() for piece in pieces[::2]]
        return self._flag.join(pieces)

    def render(
        self, render: Callable[[list[Message]], str], messages: list[Message], as_parts: bool = True
    ) -> str:
        """What a template makes of marked messages, with a mark for each image.

        The template gets each image as a part, or else just the mark, as text.
        """
        if not (self._images and self._format):
            return render(messages)
        if not as_parts:
            text = render(messages)
        else:
            marks: list[str] = []
            pieces = render([self._with_parts(each, marks) for each in messages])
            *before, last = pieces.split(self._format.marker)
            if len(before) != len(marks):
                raise _left_out()
            text = "".join(piece + mark for piece, mark in zip(before, marks, strict=True)) + last
        if set(text.split(self._flag)[1::2]) != set(map(str, range(len(self)))):
            raise _left_out()
        return text

    def expanded(self, rendered: str) -> Iterator[str | Placeholder]:
        """A rendered chat as texts and placeholders in turn, with a text first and last."""
        text = ""
        for index, piece in enumerate(rendered.split(self._flag)):
            for part in self._images[int(piece)].parts() if index % 2 else [piece]:
                if isinstance(part, str):
                    text += part
                else:
                    yield from (text, part)
                    text = ""
        yield text

    def _marked_parts(self, parts: Sequence[Any]) -> list[Any]:
        """A mark joins the texts on both sides of it, as parts of text are later set apart."""
        groups: list[list[Any]] = []
        follows_image = False
        for part in parts:
            if mark := self._mark(part):
                part = {"type": "text", "text": mark}
            if (mark or follows_image) and groups and _is_text(groups[-1][0]) and _is_text(part):
                groups[-1].append(part)
            else:
                groups.append([part])
            follows_image = bool(mark)
        return [
            {**first, "text": "".join(each["text"] for each in [first, *rest])} if rest else first
            for first, *rest in groups
        ]

    def _mark(self, part: Any) -> str | None:
        """Read the part if it is an image, and give its mark."""
        match part:
            case {"type": "image_url", "image_url": {"url": str(source)} | str(source)}:
                read: Callable[[Any, str], ImageData] = ImageData.from_url
            case {"type": "image"} if key := next(filter(part.__contains__, _SOURCE_KEYS), None):
                read, source = ImageData.of, part[key]
            case {"type": "image" | "image_url"}:
                raise TreadleError(f"image {len(self) + 1} has no source; {USE_IMAGE_PARTS}")
            case _:
                return None
        if not self._format:
            raise TreadleError(self._why_no_format)
        if (number := len(self)) == MAX_IMAGES:
            raise TreadleError(f"the chat has too many images; send at most {MAX_IMAGES}")
        self._images.append(PromptImage(read(source, f"image {number + 1}"), self._format))
        return f"{self._flag}{number}{self._flag}"

    def _with_parts(self, message: Message, marks: list[str]) -> Message:
        """The message with an image part for each of its marks, which are added to `marks`."""
        content = message.get("content")
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if not (isinstance(parts, list) and all(map(_is_text, parts))):
            return message
        split, count = [], len(marks)
        for part in parts:
            for index, piece in enumerate(part["text"].split(self._flag)):
                if index % 2:
                    marks.append(f"{self._flag}{piece}{self._flag}")
                    split.append({"type": "image"})
                elif piece:
                    split.append({**part, "text": piece})
        return {**message, "content": split} if len(marks) > count else message


NO_IMAGES = ChatImages(None, "this tokenizer takes no images; use that of a loaded vision model")


def _is_text(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _left_out() -> TreadleError:
    return TreadleError(
        "the chat template leaves out an image; put it in a user's message, "
        "or use another template with --chat-template"
    )
