"""Rewrites the parts of docs/reference that the code already knows.

A page marks one as <!-- generated: FUNCTION ARGUMENT... --> and closes it with <!-- end -->.
"""

import collections
import dataclasses
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import ingot
from ingot import _core

PAGES = sorted((Path(__file__).parents[3] / "docs" / "reference").glob("*.md"))
# What a docstring writes bare: a dict, a list or a string.
LITERAL = re.compile(r'`[^`]*`|(\{[^{}]*\}|"[^"]*")')


def table(heading, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows])


def prose(text):
    text = " ".join(text.split()).removesuffix(".")
    return LITERAL.sub(lambda found: f"`{found[1]}`" if found[1] else found[0], text)


def arguments(name):
    """Those that have a default, with what the docstring's `Args:` says of each."""
    function = pkgutil.resolve_name(name)
    described = inspect.getdoc(function).partition("Args:\n")[2]
    meanings = dict(re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", described, re.M))
    rows = []
    for each in inspect.signature(function).parameters.values():
        if each.default is not each.empty:
            default = "" if each.default in (None, ()) else f"`{each.default!r}`".replace("'", '"')
            rows.append([f"`{each.name}`", default, prose(meanings[each.name])])
    return table(["Argument", "Default", "Meaning"], rows)


def flags():
    from ingot.serve._flags import spellings_of

    rows = [
        [", ".join(f"`{flag}`" for flag in spellings_of(name)), _core.option_help(name).replace("*", r"\*")]
        for name in _core.option_names()
    ]
    return table(["Flag", "Meaning"], rows)


def server_settings():
    rows = [
        [f"`--{each.name.replace('_', '-')}`", f"{each.default:,.0f}", each.metadata["help"]]
        for each in dataclasses.fields(ingot.serve.Settings)
    ]
    return table(["Flag", "Default", "Meaning"], rows)


def errors():
    exported = [getattr(ingot, name) for name in ingot.__all__ if name.endswith("Error") and name != "Error"]
    rows = [[f"`{each.__name__}`", f"`{each.__base__.__name__}`", prose(each.__doc__)] for each in exported]
    return table(["Class", "Base", "Cause"], rows)


def operators():
    domains = collections.defaultdict(list)
    for operator in ingot.supported_operators():
        domain, _, name = operator.rpartition(".")
        domains[domain or "ai.onnx"].append(name)
    return "\n\n".join(
        f"### {domain} ({len(names)})\n\n{textwrap.fill(', '.join(names), 116)}"
        for domain, names in sorted(domains.items())
    )


def regenerated(text):
    def fill(place):
        function, *words = place[2].split()
        return f"{place[1]}\n{globals()[function](*words)}\n\n{place[3]}"

    return re.sub(r"(<!-- generated: (.*?) -->\n).*?(<!-- end -->)", fill, text, flags=re.S)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerated(page.read_text()))
