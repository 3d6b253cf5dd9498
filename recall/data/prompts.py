"""A file of prompts: one on each line, or rows in any layout, whose answers are not read."""

from pathlib import Path

from recall.data.layouts import Messages, read_rows
from recall.errors import InputError


def read_prompts(path: Path) -> list[str | Messages]:
    if not (prompts := [row.messages or row.prompt for row in read_rows(path, answers=False)]):
        raise InputError(f"{path} holds no prompts")
    return prompts
