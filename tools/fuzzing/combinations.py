"""Reads which combinations are offered from the manual, so that the fuzzer and the tests hold the library to it."""

import re
from collections.abc import Collection
from pathlib import Path

import anygemm as ag

PAGE = Path(__file__).parents[2] / "docs/combinations.md"

WORDS = {
    "Packed": "[Pp]acked",
    "Quantised a": "quantised",
    "Quantised b": "quantised",
    "Pair": "Pair",
    "Epilogue": "epilogue",
    "Row reduction": r"reduc|ep\.\w+|epilogue",
    "Other reduction": r"reduc|ep\.\w+|epilogue",
    "Float sum": r"ep\.sum",
    "Scatter": "scatter|accumulate",
    "Top k": r"\bk\b",
    "Batch invariant": "batch_invariant",
}
"""For each feature, a pattern by which a refusal names it."""


def _tables() -> list[list[list[str]]]:
    """The cells of each table on the page, without their markup."""
    tables = []
    for text in re.findall(r"(?:^\|.*\n)+", PAGE.read_text(), re.MULTILINE):
        rows = [line.replace("`", "").strip("|").split("|") for line in text.splitlines() if "---" not in line]
        tables.append([[cell.strip() for cell in row] for row in rows])
    return tables


(_HEADING, *_ROWS), (_, *_CLASHES) = _tables()
CELLS = {function: dict(zip(_HEADING[1:], cells, strict=True)) for function, *cells in _ROWS}
"""For each function and feature: "yes", "no", or "" if the function has no keyword for it."""
CLASHES = [(first, second) for first, second, _ in _CLASHES]
"""The pairs of features that exclude each other."""


def not_offered(function: str, features: Collection[str]) -> list[str]:
    """Those of a call's features that the function lacks, or that exclude each other."""
    lacking = [feature for feature, cell in CELLS[function].items() if feature in features and cell != "yes"]
    clashing = [feature for pair in CLASHES if set(pair) <= set(features) for feature in pair]
    return lacking + clashing


def says_so(error: ag.Error, features: Collection[str]) -> bool:
    """Whether an error names one of these features, and says that it is not offered."""
    names_one = any(re.search(WORDS[feature], str(error)) for feature in features)
    return names_one and re.search(r"\b(not|no|only)\b", str(error)) is not None
