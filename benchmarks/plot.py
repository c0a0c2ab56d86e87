"""Draw step cost against session length: plot.py RESULTS IMAGE. It runs in the rivals' environment."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure
from processes import NAMES
from speed_worker import WINDOW

STYLES = {
    "outlast": {"color": "#0072b2", "linewidth": 3},
    "floor": {"color": "#666666", "linestyle": ":", "label": "Floor: two synced appends"},
    "langgraph": {"color": "#d55e00"},
    "langgraph:delta": {"color": "#d55e00", "linestyle": "--"},
    "agents": {"color": "#009e73"},
    "dbos": {"color": "#cc79a7"},
    "pi": {"color": "#e69f00"},
}


def draw(rows, image):
    figure = Figure(figsize=(9, 4.5), dpi=130, layout="constrained")
    axes = figure.subplots()
    for peer, row in sorted(rows.items(), key=lambda item: -item[1]["curve"][-1]):
        middles = [(n + 0.5) * WINDOW for n in range(len(row["curve"]))]
        axes.plot(middles, row["curve"], **{"label": NAMES[peer], "linewidth": 1.8} | STYLES.get(peer, {}))
    axes.set(xlabel="Steps so far in the session", ylabel="CPU ms a step (log scale)", yscale="log")
    axes.set_xlim(0, max(row["steps"] for row in rows.values()))
    axes.set_title("The cost of a step as a session grows", loc="left")
    axes.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.savefig(image)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text())["step"], sys.argv[2])
