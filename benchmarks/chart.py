"""Draws the ways to await a kernel side by side."""

from matplotlib.figure import Figure

from benchmarks.tables.formatting import show
from benchmarks.tables.waiting import WAYS

_PANELS = {
    "round_trip.{}.median_us": "A tiny kernel's round trip\n(less is better)",
    "tasks.{}.per_s": "Kernels from 256 tasks\n(more is better)",
    "long_kernel.{}.cpu_percent": "CPU during a 20 ms kernel\n(less is better)",
}


def draw(figures, device, path):
    chart = Figure(figsize=(11, 3.6), layout="constrained")
    names = [title.replace("*", "").replace("`", "") for title in WAYS.values()]
    colours = ["#2a7f3f" if way == "aiogpu" else "#9aa3ad" for way in WAYS]
    for axes, (key, title) in zip(chart.subplots(1, 3, sharey=True), _PANELS.items(), strict=True):
        keys = [f"awaiting.asyncio.{key.format(way)}" for way in WAYS]
        bars = axes.barh(names, [figures[each] for each in keys], color=colours)
        axes.bar_label(bars, [show(figures, each) for each in keys], padding=3)
        axes.set_title(title, fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.3)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    chart.axes[0].invert_yaxis()
    chart.suptitle(f"Awaiting a kernel on asyncio, {device}")
    chart.savefig(path, dpi=110, metadata={"Software": None})
