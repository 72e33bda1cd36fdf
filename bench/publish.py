"""Writes the manual's figures and charts from bench/results.json, after adding new results to it.

    python bench/publish.py                       # after an edit of results.json
    python bench/publish.py zoo race.jsonl        # what race.py wrote
    python bench/publish.py networks out.json     # what compare.py --json wrote

results.json maps each table's name to:

    machine   what it was measured on
    command   what measures it
    columns   a heading for each key that is shown; "speedup" is "peer_ms" over "ms"
    rows      objects with a "name"; a cell is a number or a text
    peer      optional: whose times "peer_ms" holds. The table then has a chart and a summary
    note      optional: a remark on these rows, dropped once they have all been measured again

A page marks the place of a table as <!-- results: NAME -->, or of its chart and summary alone as
<!-- summary: NAME -->, and closes it with <!-- end -->.
"""

import argparse
import json
import os
import re
import statistics
import sys
from pathlib import Path
from typing import Any

from chart import chart

Row = dict[str, Any]
Table = dict[str, Any]

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "bench" / "results.json"
CHARTS = ROOT / "docs" / "charts"
PAGES = [ROOT / "README.md", ROOT / "docs" / "performance.md"]
PLACE = re.compile(r"(<!-- (results|summary): (\w+) -->\n).*?(<!-- end -->)", re.S)


def row_of_comparison(result: Row) -> Row:
    """One result of compare.py. Options other than the defaults become part of its name."""
    options = result["options"]
    words = [result["workload"], options["precision"], *(options["kernels"] or [])]
    words += [options["tune"]] * (options["tune"] != "quick")
    row = result | {"name": ", ".join(words)}
    for key, peer in {"peer_ms": result["peer"], "eager_ms": "eager"}.items():
        if "ms" in result["peers"].get(peer, {}):
            row[key] = result["peers"][peer]["ms"]
    return row


def read_rows(file: Path) -> list[Row]:
    """A JSON list as compare.py writes it, or a row on each line."""
    text = file.read_text(encoding="utf-8-sig")
    if text.lstrip().startswith("["):
        return [row_of_comparison(result) for result in json.loads(text)]
    return [json.loads(line) for line in text.splitlines() if line.strip()]


def add_rows(table: Table, rows: list[Row], machine: str | None) -> None:
    """Replaces the rows of the same names. A table never mixes machines, so a new one starts it afresh."""
    if machine not in (None, table["machine"]):
        table.update(machine=machine, rows=[])
    known = {row["name"]: row for row in table["rows"]}
    if {row["name"] for row in rows} >= known.keys():
        table.pop("note", None)
    for row in rows:
        if machine is None and "device" in row and table["machine"] not in row["device"]:
            raise ValueError(f"these ran on {row['device']}, not on {table['machine']}: pass --machine")
        # What was not measured this time goes, but for the floors and the peer's figures.
        old = known.get(row["name"], {})
        kept = {key: old[key] for key in old if key.startswith(("floor", "peer", "eager"))}
        if "peer_ms" in kept:
            kept["peer_ran_apart"] = "peer_ms" not in row
        cells = {key: row[key] for key in table["columns"] if key in row}
        if "failure" in row:
            cells = {"name": row["name"], "ms": "failed"}
        known[row["name"]] = {"name": row["name"]} | kept | cells
    table["rows"] = list(known.values())


def times_of(table: Table) -> dict[str, tuple[float, float]]:
    pairs = {row["name"]: (row.get("ms"), row.get("peer_ms")) for row in table["rows"]}
    return {name: pair for name, pair in pairs.items() if all(isinstance(ms, int | float) for ms in pair)}


def cell(value: float | str) -> str:
    """Numbers get three significant digits, and the smallest two."""
    if isinstance(value, str):
        return value.replace("|", r"\|")
    if isinstance(value, int) or value >= 100:
        return f"{value:,.0f}"
    return f"{value:.1e}".replace("e-0", "e-") if 0 < value < 0.01 else f"{value:.3g}"


def summary(name: str, table: Table, page: Path) -> list[str]:
    speedups = {name: peer / own for name, (own, peer) in times_of(table).items()}
    if not speedups:
        return []
    losses = [f"`{name}`" for name, speedup in speedups.items() if speedup < 1]
    failures = [f"`{row['name']}`" for row in table["rows"] if row.get("ms") == "failed"]
    mean = statistics.geometric_mean(speedups.values())
    sentences = [
        f"On {table['machine']}, Ingot is {mean:.2f} times as fast as {table['peer']}, "
        f"as the geometric mean of {len(speedups)} workloads.",
        f"The median is {statistics.median(speedups.values()):.2f}.",
        f"It is slower on {', '.join(losses)}." if losses else "It is slower on none.",
        *([f"It failed on {', '.join(failures)}."] if failures else []),
    ]
    path = os.path.relpath(CHARTS / f"{name}.svg", page.parent)
    return ["\n".join(sentences), f"![Ingot's speed-up over {table['peer']}]({path})"]


def grid(table: Table) -> str:
    speedups = {name: {"speedup": f"{peer / own:.2f}"} for name, (own, peer) in times_of(table).items()}
    rows = [row | speedups.get(row["name"], {}) for row in table["rows"]]
    columns = {key: title for key, title in table["columns"].items() if any(key in row for row in rows)}
    lines = [f"| {' | '.join(columns.values())} |", "|---" + "|--:" * (len(columns) - 1) + "|"]
    lines += [f"| {' | '.join(cell(row.get(key, '')) for key in columns)} |" for row in rows]
    return "\n".join(lines)


def caption(table: Table) -> str:
    sentences = [f"Machine: {table['machine']}. Command: `{table['command']}`."]
    if any(row.get("peer_ran_apart") for row in table["rows"]):
        sentences.append("The peer's times come from a separate run.")
    return "\n".join([*sentences, *([table["note"]] if "note" in table else [])])


def published(tables: dict[str, Table]) -> dict[Path, str]:
    """The text of each page and chart."""
    files = {}
    for page in PAGES:

        def fill(place: re.Match[str], page: Path = page) -> str:
            start, kind, name, end = place.groups()
            parts = summary(name, tables[name], page) if "peer" in tables[name] else []
            if kind == "results":
                parts += [grid(tables[name]), caption(tables[name])]
            return "\n".join([start, *(f"{part}\n" for part in parts), end])

        files[page] = PLACE.sub(fill, page.read_text())
    for name, table in tables.items():
        if "peer" in table and (times := times_of(table)):
            title = f"Ingot's speed-up over {table['peer']} on {table['machine']}"
            files[CHARTS / f"{name}.svg"] = chart(title, times)
    return files


def results_text(tables: dict[str, Table]) -> str:
    """JSON with a line for each row, so that a difference reads as the table does."""
    indented = json.dumps(tables, indent=1, ensure_ascii=False)
    return re.sub(r"\n {4}|\n {3}(?=})", " ", indented) + "\n"


def main() -> None:
    tables = json.loads(RESULTS.read_text())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", nargs="?", choices=tables, metavar="TABLE", help="where the new results go")
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE")
    parser.add_argument("--machine", help="what they ran on, if that has changed")
    arguments = parser.parse_args()
    if arguments.table:
        if not (rows := [row for file in arguments.files for row in read_rows(file)]):
            parser.error(f"there are no results for {arguments.table}")
        add_rows(tables[arguments.table], rows, arguments.machine)
    CHARTS.mkdir(exist_ok=True)
    for path, text in ({RESULTS: results_text(tables)} | published(tables)).items():
        path.write_text(text)


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(f"publish.py: {error}")
