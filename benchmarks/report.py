"""Rewrite the figures and the plot of docs/reference/benchmarks.md from the results: report.py [RESULTS [PAGE]]"""

import json
import re
import subprocess
import sys
from pathlib import Path

from crash import CASES
from processes import GUARDED, HERE, NAMES, RESULTS, RIVALS, RIVALS_PYTHON

PLOT = "../images/step-cost.png"
UNMEASURED = "not measured"


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(head, rows):
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    lines = [head, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines) if rows else ""


def speed(results):
    def cell(row, figure):
        try:
            return number(figure(row)) + (f" ({row['steps']:,} steps)" if row.get("capped") else "")
        except KeyError:
            return ""

    lines = [
        ("CPU ms a step, 1,000 steps", "step", lambda row: row["cpu_ms"]),
        ("CPU ms a step, 1,000 steps, default limits", "defaults", lambda row: row["cpu_ms"]),
        ("CPU ms a step, 50 steps", "short", lambda row: row["cpu_ms"]),
        ("CPU ms a turn, 100 turns of one step", "turns", lambda row: row["cpu_ms"]),
        ("Wall ms a step, 1,000 steps", "step", lambda row: row["wall_ms"]),
        ("CPU ms a step over HTTP, 500 steps", "http", lambda row: row["cpu_ms"]),
        ("Steps a second, 200 sessions", "concurrent", lambda row: 1000 / row["wall_ms"]),
        ("The same, on PostgreSQL", "postgres", lambda row: 1000 / row["wall_ms"]),
        ("Disk MB, 1,000 steps", "step", lambda row: row["disk_bytes"] / 1e6),
        ("Reopening 1,000 steps, wall ms", "step", lambda row: row["reopen_ms"]),
        ("Reopening 1,000 steps, CPU ms", "step", lambda row: row["reopen_cpu_ms"]),
        ("Syncs a step", "syncs", lambda row: round(row["syncs"], 1)),
    ]
    rows = [
        [title, *(cell(results[section].get(peer, {}), figure) for peer in NAMES)]
        for title, section, figure in lines
        if results.get(section)
    ]
    return table(["", *NAMES.values()], rows)


def alone(results):
    sentences = {
        "long": "10,000 steps | {cpu_ms:.2f} ms of CPU a step, {disk_bytes:,} bytes, reopened in {reopen_ms:.0f} ms",
        "many": "Listing 10,000 sessions, warm process | `ls` {ls_ms:.0f} ms, of which reading the store "
        "{summaries_ms:.0f} ms; floor {floor_ms:.0f} ms\n"
        "Listing 10,000 sessions, whole process | `ls` {ls_process_ms:.0f} ms; floor {floor_process_ms:.0f} ms\n"
        "The process with 1, then 10,000 waiting | threads {first[threads]}, {last[threads]}; tasks {first[tasks]}, "
        "{last[tasks]}; descriptors {first[descriptors]}, {last[descriptors]}",
        "children": "100 children | {children[cpu_ms]:.0f} ms of CPU in {children[wall_ms]:.0f} ms\n"
        "100 separate sessions | {separate[cpu_ms]:.0f} ms of CPU in {separate[wall_ms]:.0f} ms",
        "cancel": "A cancel from another process | median {median_ms:.0f} ms, worst {worst_ms:.0f} ms",
        "compaction": "20,000 steps, {compactions} compactions | early {early_ms:.2f} ms of CPU a step and "
        "{early_bytes:,} bytes held; late {late_ms:.2f} ms and {late_bytes:,} bytes",
    }
    lines = [text.format(**results[name]["outlast"]) for name, text in sentences.items() if results.get(name)]
    return table(["Case", "Figures"], [line.split(" | ") for text in lines for line in text.splitlines()])


def crashes(results):
    return crash_table(results, {peer: NAMES[peer] for peer in ("outlast", *RIVALS)})


def guarded(results):
    holds = results.get("holds", {})
    counts = [
        f"{holds[peer]['holds']} (ledger {holds[peer]['ledger']})" if peer in holds else UNMEASURED for peer in GUARDED
    ]
    return crash_table(results, GUARDED, [["Needless holds, with no kill", *counts]] if holds else [])


def crash_table(results, peers, more_rows=()):
    def cell(row):
        causes = [cause for cause in ("runtime", "model") if row[f"by_{cause}"]]
        notes = [row["ledger"] + (f" ({' and '.join(causes)})" if causes else "")]
        if waits := any(outcome.get("answer") == "waiting" for outcome in row["outcomes"]):
            notes.append("asks a person")
        if row["refused"]:
            notes.append("history refused (400)")
        else:
            notes += sorted({f"`{outcome['error']}`" for outcome in row["outcomes"] if "error" in outcome})
        if row["forgotten"] and not (causes or waits):  # A run that waits may have sent no request at all.
            notes.append("call forgotten")
        return ", ".join(notes)

    cases = {case: found for case in CASES if peers.keys() & (found := results.get(f"crash/{case}", {}))}
    rows = [[case, *(cell(found[p]) if p in found else UNMEASURED for p in peers)] for case, found in cases.items()]
    if "outlast" in peers and (found := cases.get("Resume")):
        told = [("yes" if found[peer]["warned"] else "no") if peer in found else UNMEASURED for peer in peers]
        rows.append(["The model is told of the doubt", *told])
    return table(["Case", *peers.values()], [*rows, *more_rows])


def provenance(results):
    rows = [row for section in results.values() for row in section.values()]
    runs, machines = sorted({row["run"] for row in rows}), sorted({row["machine"] for row in rows})
    when = "in one run" if len(runs) == 1 else f"in {len(runs)} separate runs, the last"
    return f"Measured {when} on {runs[-1][:10]}: {'; '.join(machines)}." if rows else ""


def versions():
    pins = (HERE / "rivals/requirements.txt").read_text().split()
    names = re.compile(r"lang(chain|graph)(-openai|-checkpoint-sqlite)?==|openai|pydantic|dbos|pi-")
    return "Versions: " + ", ".join(pin.replace("==", " ") for pin in pins if names.match(pin)) + "."


def blocks(results):
    return {block.__name__: block(results) for block in (provenance, speed, alone, crashes, guarded)}


def publish(source, page):
    results = json.loads(source.read_text())
    fills = blocks(results) | {"versions": versions(), "plot": ""}
    if results.get("step"):
        (page.parent / PLOT).parent.mkdir(exist_ok=True)
        subprocess.run([RIVALS_PYTHON, HERE / "plot.py", source, page.parent / PLOT], check=True)
        fills["plot"] = f"![CPU a step against the length of the session, for each runtime]({PLOT})"
    text = page.read_text()
    for name, fill in fills.items():
        opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
        start, end = text.index(opening) + len(opening), text.index(closing)
        text = text[:start] + (f"\n\n{fill}\n\n" if fill else "\n") + text[end:]
    page.write_text(text)


if __name__ == "__main__":
    source = Path(sys.argv[1]) if sys.argv[1:] else RESULTS / "full.json"
    if not source.exists():
        sys.exit(f"There are no results at {source}: run `make bench` first.")
    publish(source, Path(sys.argv[2]) if sys.argv[2:] else HERE.parent / "docs/reference/benchmarks.md")
