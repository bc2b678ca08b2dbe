"""Formats scenario results as JUnit XML, for CI services."""

import re
from typing import Literal
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from msgspec import Struct

# XML does not allow these characters, even as character references.
_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class ScenarioReport(Struct):
    """The result of one scenario. Its field names are part of the `--json` output."""

    file: str
    name: str
    outcome: Literal["passed", "failed", "skipped"]
    seconds: float
    runs: int
    crashes: int
    # Why it failed or was skipped.
    detail: str | None = None


def format_junit_xml(results: list[ScenarioReport]) -> bytes:
    root = Element("testsuites", _compute_totals(results))
    for file in dict.fromkeys(result.file for result in results):
        file_results = [result for result in results if result.file == file]
        suite = SubElement(
            root, "testsuite", _compute_totals(file_results), name=_sanitize_text(file)
        )
        for result in file_results:
            names = {"name": _sanitize_text(result.name), "classname": _sanitize_text(file)}
            case = SubElement(suite, "testcase", names, time=f"{result.seconds:.3f}")
            if result.outcome != "passed":
                detail = _sanitize_text(result.detail or "")
                tag = "failure" if result.outcome == "failed" else "skipped"
                SubElement(case, tag, message=detail.partition("\n")[0]).text = detail
    indent(root)
    return tostring(root, encoding="utf-8", xml_declaration=True)


def _compute_totals(results: list[ScenarioReport]) -> dict[str, str]:
    outcomes = [result.outcome for result in results]
    return {
        "tests": str(len(results)),
        "failures": str(outcomes.count("failed")),
        "errors": "0",
        "skipped": str(outcomes.count("skipped")),
        "time": f"{sum(result.seconds for result in results):.3f}",
    }


def _sanitize_text(text: str) -> str:
    return _INVALID_XML_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text)
