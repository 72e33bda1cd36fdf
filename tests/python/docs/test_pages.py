"""The manual's links, and the parts of it that are generated."""

import importlib
import json
import re

import pytest

import reference_pages
from manual import ROOT


@pytest.fixture
def publish(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module("publish")


@pytest.fixture
def table():
    rows = [{"name": "a", "ms": 2.0, "peer_ms": 4.0, "error": 0.1}, {"name": "b", "ms": 4.0, "peer_ms": 2.0}]
    columns = {key: key for key in ("name", "ms", "peer_ms", "speedup", "error")}
    return {
        "machine": "H200",
        "command": "race",
        "peer": "P",
        "note": "Noisy.",
        "columns": columns,
        "rows": rows,
    }


def test_links_lead_somewhere():
    """As a repository's host resolves them. `./dev docs` checks the site's."""
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(
            r"\]\((?!http)([\w./-]+\.(?:md|svg)|)(?:#([^)]+))?\)", page.read_text()
        ):
            headings = re.findall(r"^#+ (.*)", (page.parent / (path or page.name)).read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert not anchor or anchor in anchors, f"{page} links to {path}#{anchor}"


def test_the_reference_is_current():
    pytest.importorskip("ingot.serve", exc_type=ImportError)
    for page in reference_pages.PAGES:
        text = page.read_text()
        assert text == reference_pages.regenerated(text), "run tests/python/support/reference_pages.py"


def test_the_figures_are_current(publish):
    tables = json.loads(publish.RESULTS.read_text())
    for path, text in publish.published(tables).items():
        assert path.read_text() == text, "change bench/results.json, and run bench/publish.py"
    assert sorted(re.findall(r"<!-- results: (\w+)", publish.PAGES[-1].read_text())) == sorted(tables)


def test_new_times_keep_the_peers_and_say_so(publish, table):
    publish.add_rows(table, [{"name": "a", "ms": 1.0, "steps": []}], None)
    assert publish.grid(table).splitlines()[2:] == ["| a | 1 | 4 | 4.00 |", "| b | 4 | 2 | 0.50 |"]
    assert "separate run" in publish.caption(table) and "Noisy" in publish.caption(table)
    summary = publish.summary("t", table, ROOT / "README.md")[0]
    assert "1.41 times" in summary and "slower on `b`." in summary

    publish.add_rows(table, [{"name": name, "ms": 1.0, "peer_ms": 2.0} for name in "ab"], None)
    assert publish.caption(table) == "Machine: H200. Command: `race`."


def test_a_failure_leaves_no_old_time(publish, table):
    publish.add_rows(table, [{"name": "a", "failure": "out of memory"}], None)
    assert list(publish.times_of(table)) == ["b"]
    assert "failed on `a`" in publish.summary("t", table, ROOT / "README.md")[0]


def test_a_table_never_mixes_machines(publish, table, tmp_path):
    options = {"precision": "fp16", "tune": "quick", "kernels": ["portable"]}
    result = {"workload": "c", "options": options, "device": "cuda (NVIDIA H100)", "ms": 3.0, "peer": "P"}
    (tmp_path / "out.json").write_text(json.dumps([result | {"peers": {"P": {"ms": 6.0}}}]))
    rows = publish.read_rows(tmp_path / "out.json")
    with pytest.raises(ValueError, match="pass --machine"):
        publish.add_rows(table, rows, None)
    publish.add_rows(table, rows, "H100")
    assert table["rows"] == [{"name": "c, fp16, portable", "ms": 3.0, "peer_ms": 6.0}]
