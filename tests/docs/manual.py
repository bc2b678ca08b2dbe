"""Parses the manual's pages into code spans, links and executable steps."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


@dataclass
class Command:
    text: str
    # Empty if the page shows no output, which is then not compared.
    expected_output: str = ""


@dataclass
class File:
    name: str
    text: str


class Page:
    def __init__(self, path):
        self.path = path
        self.text = path.read_text()
        self._tokens = MarkdownIt().enable("table").parse(self.text)
        self._inline_tokens = [child for token in self._tokens for child in token.children or ()]

    def __repr__(self):
        return self.path.name

    @property
    def code_spans(self):
        """The inline code of paragraphs and tables."""
        return [token.content for token in self._inline_tokens if token.type == "code_inline"]

    @property
    def links(self):
        return [
            link for t in self._inline_tokens if (link := t.attrGet("href") or t.attrGet("src"))
        ]

    @property
    def anchors(self):
        """The anchors that GitHub generates from the headings."""
        pairs = zip(self._tokens, self._tokens[1:], strict=False)
        titles = (title.content for start, title in pairs if start.type == "heading_open")
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    @property
    def blocks(self):
        return [token for token in self._tokens if token.type in ("fence", "code_block")]

    @property
    def steps(self):
        """The commands to run and the files to save, in order."""
        return [step for block in self.blocks for step in self._parse_steps(block)]

    @property
    def commands(self):
        return [step.text for step in self.steps if isinstance(step, Command)]

    def _parse_steps(self, block):
        text = block.content.replace("\\\n", "")
        if block.info == "sh":
            return [Command(line) for line in text.splitlines() if line]
        if block.info == "console" and text.startswith("$ "):
            return [Command(*part.split("\n", 1)) for part in re.split(r"(?m)^\$ ", text)[1:]]
        if name := re.match(r"(?:#|--) (\S+\.\w+)\n", text):
            return [File(name[1], block.content)]
        # The state diagram has a test of its own.
        assert text.startswith("stateDiagram"), (
            f"{self}, line {block.map[0] + 1}: no test runs this block. Make it `sh` or `console`, "
            "or name a file in a comment on its first line"
        )
        return []


PAGES = {
    path.name: Page(path) for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
}
