"""The pages of the manual, and the examples in them."""

import re
from pathlib import Path

_ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [_ROOT / "README.md", *sorted(_ROOT.glob("docs/*.md"))]}


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)
