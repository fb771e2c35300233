"""Between text and token ids: tokenizers, chat templates, streaming, reasoning and tool calls."""

from treadle.text.stream import TextStream
from treadle.text.tokenizer import Tokenizer
from treadle.text.tokenizers.auto import choose_tokenizer
from treadle.text.tokenizers.from_folder import tokenizer_from_folder
from treadle.text.tokenizers.from_gguf import tokenizer_from_gguf

__all__ = [
    "TextStream",
    "Tokenizer",
    "choose_tokenizer",
    "tokenizer_from_folder",
    "tokenizer_from_gguf",
]
