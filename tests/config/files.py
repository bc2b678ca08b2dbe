"""Builders of small queue files and YARN files, and a strategy that mutates valid text."""

import re
from pathlib import Path

from hypothesis import strategies as st

from clew.service.config.queue_file import parse_queue_file
from clew.service.config.yarn.settings import PREFIX

PROJECT_ROOT = Path(__file__).parents[2]

_TOKEN = r"[\w.%-]+|\s+|."
# Split into words; words plus innermost lists, mappings and strings; numbers; or lines.
_SPLIT_PATTERNS = [_TOKEN, r'\[[^][]*\]|{[^{}]*}|"[^"]*"|' + _TOKEN, r"\d+|\D+", r".+\n?|\n"]
_EDGE_CASE_TOKENS = [
    "", " ", "\n", "\t", "\x00", "\ufeff", "é", "-1", "0", "1.5", "1e999", "9" * 5000, "nan",
    "no", "*", "'*'", "%", "101%", "0%", "[]", "{}", "[a]", "{a: b}", "*a", "&a ", "!!binary ", '"',
    "null", ",", ";", ":", "root", "a.b", "(", "0w", "${x}", "<",
    "1e-999", "9" * 19, "٣", "²", "2026-02-30", "\\ud800", "[" * 2000, "- ", "? ", "true", "[[]]",
]  # fmt: skip


def build_queue_file(*queues, partition=""):
    """Return a file with the Nth of `queues`, a flow mapping's content, on line N + 1."""
    lines = "".join(f"  {{{queue}}},\n" for queue in queues)
    return f"partitions: [{{{partition and partition + ', '}queues: [\n{lines}]}}]"


def index_queues_by_path(queue, prefix=""):
    path = prefix + queue.name
    queues = {path: queue}
    for child in queue.children:
        queues |= index_queues_by_path(child, f"{path}.")
    return queues


def parse_queues(text, partition=0):
    return index_queues_by_path(parse_queue_file(text).config.partitions[partition].root)


def parse_yarn_properties(lines):
    for line in filter(None, lines.split("\n")):
        key, _, value = line.partition("=")
        yield key if key.startswith("yarn.") else PREFIX + key, value


def build_yarn_xml(lines):
    body = "".join(
        f"<property><name>{k}</name><value>{v}</value></property>"
        for k, v in parse_yarn_properties(lines)
    )
    return f"<configuration>{body}</configuration>".encode()


@st.composite
def mutate_text(draw, text):
    """Replace one to three tokens of `text` with edge cases, or with other tokens of `text`."""
    tokens = re.findall(draw(st.sampled_from(_SPLIT_PATTERNS)), text)
    indexes = [index for index, token in enumerate(tokens) if not token.isspace()]
    replacement_strategy = st.tuples(
        st.sampled_from(indexes), st.sampled_from(_EDGE_CASE_TOKENS) | st.sampled_from(tokens)
    )
    replacements = dict(draw(st.lists(replacement_strategy, min_size=1, max_size=3)))
    return "".join(replacements.get(token_index, token) for token_index, token in enumerate(tokens))
