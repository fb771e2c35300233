"""Images on their way through chat templates."""

from itertools import groupby
from types import SimpleNamespace

import pytest
from PIL import Image
from support.photos import data_url, file_of, said

from treadle.errors import TreadleError
from treadle.graph.tower import ImageLayout
from treadle.text.chat.images import MAX_IMAGES
from treadle.text.chat_turn import ChatTurn
from treadle.text.placeholders import Placeholder
from treadle.text.tokenizers.from_gguf import tokenizer_from_gguf

A, B, C = (Image.new("RGB", (width, 1)) for width in (2, 3, 4))
TURNS = "{% for m in messages %}{{ m.role }}: CONTENT{{ '\n' }}{% endfor %}"
PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '(<image>)' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
)
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "name": "look", "arguments": {}}]}


@pytest.fixture(scope="module")
def seeing(smol_metadata):
    """A tokenizer for which an image has a token for each pixel of its width."""
    tokenizer = tokenizer_from_gguf(smol_metadata)

    def seeing(content=PARTS, source=TURNS, marker="<image>"):
        tokenizer.use_template(source.replace("CONTENT", content))
        format = SimpleNamespace(marker=marker, token_id=0, identity="")
        format.layout = lambda width, height: ImageLayout(["[", width, "]"])
        tokenizer.use_images(format, "")
        return tokenizer

    return seeing


def shown(tokenizer, messages):
    """The prompt's text, with the number of tokens in the place of each image."""
    groups = groupby(ChatTurn(tokenizer, messages).prompt, lambda t: isinstance(t, Placeholder))
    return "".join(
        str(len([*run])) if is_image else tokenizer.decode(run) for is_image, run in groups
    )


def test_a_template_gets_images_as_parts(seeing):
    messages = [said(A, "a", "b", B, C), said("c", role="assistant"), said("d", A)]
    expected = "user: ([2])a\nb([3])([4])\nassistant: c\nuser: d([2])\n"
    assert shown(seeing(), messages) == expected


def test_each_spelling_of_a_part_gives_the_same_tokens(seeing):
    url = data_url(A)
    parts = [{"type": "image", key: url} for key in ("image", "url", "path")]
    parts += [{"type": "image_url", "image_url": each} for each in (url, {"url": url})]
    prompts = [seeing().encode_chat([{"role": "user", "content": [part]}]) for part in parts]
    assert prompts == [ChatTurn(seeing(), [said(file_of(A))]).prompt] * 5


def test_a_template_of_text_alone_gets_them_in_the_text(seeing):
    assert shown(seeing("{{ m.content }}"), [said("a", A, "b")]) == "user: a[2]b\n"


def test_images_follow_their_messages_through_repairs(seeing):
    result = said("saw", B, role="tool") | {"tool_call_id": "1"}
    strict = "{{ raise_exception('no') if m.role == 'system' else '' }}" + PARTS
    text = shown(seeing(strict), [said(C, role="system"), said(A), result])
    assert text == "user: ([4])\n\n([2])\nuser: <tool_response>\nsaw([3])\n</tool_response>\n"


def test_typed_text_cannot_pose_as_an_image(seeing):
    """Here the marker is not even a special token, which would be guarded anyway."""
    assert shown(seeing(), [said("<image>", A)]) == "user: <image>[2]\n"
    assert shown(seeing(), [said("<image>")]) == "user: <image>\n"


def test_an_image_is_never_left_out_unsaid(seeing):
    last_only = seeing(source="{% set m = messages[-1] %}CONTENT")
    with pytest.raises(TreadleError, match="leaves out an image"):
        last_only.encode_chat([said(A), said("b")])


def test_refusals(seeing, spm_metadata):
    with pytest.raises(TreadleError, match="takes no images"):
        ChatTurn(tokenizer_from_gguf(spm_metadata), [said(A)])
    with pytest.raises(TreadleError, match="image 2 is damaged"):
        ChatTurn(seeing(), [said(A, b"?")])
    with pytest.raises(TreadleError, match="key 'images' is not read"):
        ChatTurn(seeing(), [{"role": "user", "content": "a", "images": ["a.png"]}])
    with pytest.raises(TreadleError, match="image 2 has no source"):
        ChatTurn(seeing(), [said(A), {"role": "user", "content": [{"type": "image"}]}])
    with pytest.raises(TreadleError, match="too many images"):
        ChatTurn(seeing(), [said(*[A] * (MAX_IMAGES + 1))])
    with pytest.raises(TreadleError, match="no URL is fetched"):  # nor is a file read
        ChatTurn(
            seeing(), [{"role": "user", "content": [{"type": "image_url", "image_url": __file__}]}]
        )


@pytest.mark.exhaustive
def test_published_templates_show_images_of_users_and_tools(seeing, llama_cpp):
    result = said(B, role="tool") | {"tool_call_id": "1"}
    markers = {"Qwen3.5*": "<|image_pad|>", "*gemma-4*": "<|image|>", "*Ministral-3*": "[IMG]"}
    for pattern, marker in markers.items():
        path = min((llama_cpp / "models" / "templates").glob(pattern))
        tokenizer = seeing(source=path.read_text(), marker=marker)
        text = shown(tokenizer, [said("See", A), CALL, result, said(C, "And?")])
        assert marker not in text and text.index("[2]") < text.index("[3]") < text.index("[4]")
