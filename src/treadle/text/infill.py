"""Fill-in-the-middle (FIM): the prompt that has a model write what lies between two texts."""

from collections.abc import Sequence
from typing import NamedTuple

from treadle.errors import TreadleError
from treadle.text.chat.markers import Markers, new_flag
from treadle.text.tokenizer import Tokenizer

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
# Each family's tokens for the prefix, the suffix and the middle.
_FAMILIES = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    (f"<{_BAR}fim▁begin{_BAR}>", f"<{_BAR}fim▁hole{_BAR}>", f"<{_BAR}fim▁end{_BAR}>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon-H1
    ("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>"),  # Seed-Coder
    ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"),  # Codestral
)
_SUFFIX_FIRST = ("<[fim-prefix]>", "[PREFIX]")
_REPOSITORY = ("<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>", "<fim-repo>")
_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_ENDS = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|endoftext|>", "▁<EOT>", "<EOT>")
_BETWEEN_FILES = "\n\n"  # without a token for that


class SourceFile(NamedTuple):
    """Another file, or a part of one, that the model may draw on."""

    name: str
    text: str


class InfillFormat:
    """A model's FIM tokens: those that its GGUF names, or else those of a known family."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, named = tokenizer, tokenizer.infill_ids

        def found(spellings: Sequence[str]) -> list[int]:
            return [token for token in map(tokenizer.find, spellings) if token is not None]

        given = [named[role] for role in ("pre", "suf", "mid") if role in named]
        if not (tags := next((f for f in [given, *map(found, _FAMILIES)] if len(f) == 3), None)):
            raise TreadleError(
                "this model has no fill-in-the-middle tokens, so it cannot take a suffix; "
                "use a code model, such as Qwen2.5-Coder"
            )
        self._prefix, self._suffix, self._middle = tags
        self._repository = named.get("rep", next(iter(found(_REPOSITORY)), None))
        self._file = named.get("sep", next(iter(found(_FILE)), None))
        # Any of these means that the middle is over.
        self.end_ids = sorted({*tags, *named.values(), *found(_REPOSITORY + _FILE + _ENDS)})
        structural = tokenizer.special_ids.union(self.end_ids)
        self._markers = Markers((tokenizer.decode([token]) for token in structural), "")

    def prompt(self, prefix: str, suffix: str, files: Sequence[list[int]] = ()) -> list[int]:
        """The prompt's ids. `files` come from `file`."""
        context = [token for each in files for token in each]
        if context and self._file is not None:
            context += [self._file, *self._encode("current\n")]
            if self._repository is not None:
                context = [self._repository, *self._encode("project\n"), *context]
        before = [self._prefix, *self._encode(prefix, continues=False)]
        after = [self._suffix, *self._encode(suffix)]
        spelled = self._tokenizer.decode([self._prefix])
        parts = after + before if spelled in _SUFFIX_FIRST else before + after
        middle = [] if spelled == "[PREFIX]" else [self._middle]  # Codestral goes straight on
        return self._tokenizer.encode("") + context + parts + middle

    def file(self, file: SourceFile) -> list[int]:
        if self._file is None:
            return self._encode(file.text + _BETWEEN_FILES)
        return [self._file, *self._encode(f"{file.name}\n{file.text}")]

    def _encode(self, text: str, continues: bool = True) -> list[int]:
        """A source file may well spell these tokens, and that stays text."""
        flag = new_flag()
        runs = self._markers.runs(self._markers.flagged(text, flag), flag)
        return self._tokenizer.encode_runs(runs, continues)
