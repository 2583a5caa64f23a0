"""What MkDocs must do differently from GitHub, so that one source reads well on both."""

import re


def on_page_markdown(markdown: str, **_: object) -> str:
    """In a table's code, GitHub needs a backslash before a bar, and MkDocs would print it."""
    return re.sub(r"^\|.*", _without_backslashes, markdown, flags=re.MULTILINE)


def _without_backslashes(row: re.Match[str]) -> str:
    return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), row[0])
