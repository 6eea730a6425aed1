"""Draw the leads in a table that `cpu.py --json` wrote. Needs the `plot` extra.

python benchmarks/cpu_chart.py table.json chart.svg
"""

import argparse
import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

REPEATS = ("First token after", "Weights read")  # their ratios are those of prefill and decode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()

    leads = {
        row["measure"].rpartition(",")[0]: row["lead"]
        for row in json.loads(options.table.read_text())
        if "lead" in row and not row["measure"].startswith(REPEATS)
    }
    figure = Figure(figsize=(8, 0.8 + 0.32 * len(leads)), layout="constrained")
    panel = figure.add_subplot(xlabel="Lead over llama.cpp (above 1, ailia-py is better)")
    colours = ["tab:blue" if lead >= 1 else "tab:orange" for lead in leads.values()]
    panel.bar_label(panel.barh(list(leads), leads.values(), color=colours), fmt="%.2f×", padding=3)
    panel.axvline(1, color="black", linewidth=1)
    panel.invert_yaxis()
    panel.margins(x=0.1)
    panel.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(options.chart)


if __name__ == "__main__":
    main()
