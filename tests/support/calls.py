"""A tool, and the means to have a served random model call it."""

import json
import re

FIELDS = {"zip": {"type": "string", "maxLength": 5}, "count": {"enum": [4, 5]}}
PARAMETERS = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
ARGUMENTS = {"zip": "02134", "count": 5}
# More tokens than a stream sends at once, and characters that JSON escapes.
LONG_TEXT = '"0\\1"\té\x01' + "0123456789" * 20


def call_of(name, arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


CALL = call_of("find", ARGUMENTS)
LONG_CALL = call_of("find", {"zip": LONG_TEXT})
BROKEN_CALL = LONG_CALL.replace('"}}', '" oops}}')


def saying(text):
    """The fields that leave the model no other reply."""
    return {"regex_pattern": re.escape(text).replace("\\\n", "\\n")}
