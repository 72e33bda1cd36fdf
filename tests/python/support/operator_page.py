"""Rewrites the lists in docs/reference/operators.md from `ingot.supported_operators()`."""

import collections
import textwrap
from pathlib import Path

import ingot

MARKER = "<!-- tests/python/support/operator_page.py writes the rest of this page. -->\n"


def operator_page(page):
    domains = collections.defaultdict(list)
    for operator in ingot.supported_operators():
        domain, _, name = operator.rpartition(".")
        domains[domain or "ai.onnx"].append(name)
    lists = (
        f"\n### {domain} ({len(names)})\n\n{textwrap.fill(', '.join(names), 116)}\n"
        for domain, names in sorted(domains.items())
    )
    return page[: page.index(MARKER)] + MARKER + "".join(lists)


if __name__ == "__main__":
    path = Path(__file__).parents[3] / "docs" / "reference" / "operators.md"
    path.write_text(operator_page(path.read_text()))
