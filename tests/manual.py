"""Helpers that extract and run the manual's code blocks."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class CodeBlock(NamedTuple):
    file: str  # the file name from a preceding "Save it as", or empty
    language: str
    text: str


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def list_code_blocks(page):
    pattern = r"(?:as\s+`(\S+)`:\n\n)?^```(\w*)\n(.*?)^```"
    return [
        CodeBlock(*groups)
        for groups in re.findall(pattern, read_page(page), re.DOTALL | re.MULTILINE)
    ]


def get_code_blocks(page, language):
    return [block.text for block in list_code_blocks(page) if block.language == language]


def parse_commands(script):
    """Return the argv of each command in a shell block."""
    return [shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines()]


def run_commands(cli, script, *extra_options):
    """Run each selftrain command in `script` with `extra_options` appended; assert success."""
    results = []
    for program, *arguments in parse_commands(script):
        assert program == "selftrain"
        results.append(cli(*arguments, *extra_options))
        assert results[-1].status == 0, results[-1].stderr
    return results
