"""Draw decisions.png: a row of panels for each contest, and a panel for each measure."""

from pathlib import Path

from matplotlib.figure import Figure

from tests.benchmarks.judge import MEASURES

COLOURS = {"llama.cpp": "#1d4ed8", "Ollama": "#ea580c"}


def draw(contests):
    """`contests` maps a title to its totals, by library and then by server."""
    figure = Figure(figsize=(11, 8.5), layout="constrained")
    rows = figure.subfigures(len(contests), height_ratios=[len(totals) + 1 for totals in contests.values()])
    for row, (title, totals) in zip(rows, contests.items(), strict=True):
        row.suptitle(f"{title} (less is better)", fontweight="bold")
        panels = row.subplots(1, len(MEASURES), sharey=True)
        for panel, measure in zip(panels, MEASURES, strict=True):
            draw_measure(panel, measure, totals)
        panels[0].set_yticks(range(len(totals)), totals)
        panels[0].invert_yaxis()
        for label in panels[0].get_yticklabels():
            label.set_fontweight("bold" if "routefit" in label.get_text() else "normal")
    labels = [f"The small model is on {server}" for server in COLOURS]
    note = '"Told" means that the library was given both windows. Tokens paid are the large model\'s uncached ones.'
    figure.legend(panels[0].containers, labels, title=note, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(Path(__file__).with_name("decisions.png"), dpi=100, metadata={"Software": None})


def draw_measure(panel, measure, totals):
    for offset, (server, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
        counts = [found[server][measure] for found in totals.values()]
        bars = panel.barh([at + offset for at in range(len(counts))], counts, height=0.38, color=colour)
        panel.bar_label(bars, [f"{count:,}" for count in counts], padding=2, fontsize=9, color=colour)
    panel.set(title=MEASURES[measure], xticks=[], xlim=(0, 1.5 * max(1, panel.get_xlim()[1])))
    panel.tick_params(left=False)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
