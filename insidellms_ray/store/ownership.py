"""Recognises the report files that this package wrote, so that a user's file of the same name is never replaced.

Recognition is by content. It therefore needs no record of earlier commands, and works for copied directories.
"""

import re
from collections.abc import Callable
from functools import partial

import orjson
from xxhash import xxh3_64_hexdigest

_HTML_FOOTER = b"<footer>Written by insidellms-ray."
_UNSIGNED_MARKDOWN = re.compile(
    r"(### .+\n\n.+ → .+\n\n(- .*\n)*\n\| Metric \| Items \|.+\n(\|.+\|\n)+"
    r"(\n\d+ more metrics are in report\.json\.\n)?\n)+"
)
"""The complete layout of the report.md of version 0.1.0, which has no checksum line."""


def append_checksum(markdown: str) -> str:
    """Append an invisible checksum line to `markdown`, by which a report that a user has edited is detected."""
    checksum = xxh3_64_hexdigest(markdown.encode(errors="backslashreplace"))
    return f"{markdown}<!-- insidellms-ray {checksum} -->\n"


def _is_own_markdown(content: bytes) -> bool:
    text = content.decode(errors="replace")
    return text == append_checksum(text.rpartition("<!--")[0]) or bool(_UNSIGNED_MARKDOWN.fullmatch(text))


def _has_json_keys(required_keys: set[str], content: bytes) -> bool:
    try:
        document = orjson.loads(content)
    except orjson.JSONDecodeError:
        return False
    return isinstance(document, dict) and required_keys <= document.keys()


REPORT_FILES: dict[str, Callable[[bytes], bool]] = {
    "summary.json": partial(_has_json_keys, {"format", "complete", "runs", "groups", "failures"}),
    "report.json": partial(_has_json_keys, {"format", "verdict", "metrics"}),
    "report.html": lambda content: _HTML_FOOTER in content,
    "report.md": _is_own_markdown,
}
"""For each file that a command regenerates, a predicate that tells whether its content is ours."""
