"""Parsing of the documentation's Markdown pages."""

import re
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
CODE_FENCE = re.compile(r"^ *```(.*)\n((?s:.*?))^ *```$", re.MULTILINE)
CODE_SPAN = re.compile(r"`([^`]+)`")


class Sample(NamedTuple):
    language: str
    code: str
    line_number: int


@dataclass(frozen=True)
class Page:
    path: Path

    @cached_property
    def text(self):
        return self.path.read_text("utf-8")

    @property
    def samples(self):
        return [
            Sample(match[1], dedent(match[2]), 1 + self.text.count("\n", 0, match.start(2)))
            for match in CODE_FENCE.finditer(self.text)
        ]

    @property
    def prose(self):
        return CODE_FENCE.sub("", self.text)

    @property
    def code_spans(self):
        """The inline code of sentences and tables, with normalized whitespace."""
        return [" ".join(span.split()) for span in CODE_SPAN.findall(self.prose)]

    @property
    def links(self):
        return re.findall(r"\]\(([^)\s]+)\)", CODE_SPAN.sub("", self.prose))

    @property
    def anchors(self):
        """The heading anchors that GitHub generates."""
        headings = re.findall(r"^#+ (.*)", self.prose, re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def parse_commands(script):
    """Yield each command's argv without leading environment variables. The placeholder `N` becomes 1."""
    for line in script.replace("\\\n", " ").replace("&&", "\n").splitlines():
        argv = [word for token in shlex.split(line, comments=True) for word in _expand_braces(token)]
        while argv and re.match(r"[A-Z_]+=", argv[0]):
            del argv[0]
        if argv:
            yield ["1" if word == "N" else word for word in argv]


def _expand_braces(token):
    """Expand `a/{b,c}` to `a/b` and `a/c`."""
    match = re.fullmatch(r"(\S*)\{([^\s:]+,[^\s:]+)\}(\S*)", token)
    return [match[1] + option + match[3] for option in match[2].split(",")] if match else [token]


MANUAL_PAGES = [Page(path) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])]
PAGES = MANUAL_PAGES + [Page(path) for path in sorted(ROOT.glob("tools/*.md"))]
