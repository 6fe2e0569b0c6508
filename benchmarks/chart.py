"""Draws docs/performance.png from the tables of docs/performance.md, so that the two agree."""

import re
import statistics
from pathlib import Path

from matplotlib.figure import Figure

_PAGE = Path(__file__).parents[1] / "docs/performance.md"
_SECTIONS = "Operators", "Jobs", "Expressions"


def ratios(section: str) -> list[float]:
    """The last column of each table whose heading ends in a ratio."""
    text = re.findall(rf"^## {section}\n(.*?)^## ", _PAGE.read_text(), re.S | re.M)[0]
    tables = re.findall(r"(?:Ratio|/ takeput) *\|\n\|[-|]+\n((?:\|.*\n)+)", text)
    return sorted(float(row.split("|")[-2]) for table in tables for row in table.splitlines())


if __name__ == "__main__":
    found = {section: ratios(section) for section in _SECTIONS}
    figure = Figure((9, 3), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True, width_ratios=[len(x) + 12 for x in found.values()])
    for axes, (section, values) in zip(panels, found.items(), strict=True):
        axes.bar(
            range(len(values)), values, color=["#3b6ea5" if x >= 1 else "#c0504d" for x in values]
        )
        axes.axhline(1, color="black", linewidth=0.8)
        mean = statistics.geometric_mean(values)
        axes.set(xticks=[], title=f"{len(values)} {section.lower()}: {mean:.2f}")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="fastest peer's time / takeput's")
    figure.savefig(_PAGE.with_suffix(".png"), dpi=110)
