"""Draws the ways to await a kernel side by side, and how late work of each length is reported."""

from matplotlib.figure import Figure

from benchmarks.tables.formatting import show
from benchmarks.tables.waiting import FIXED_LENGTHS, WAYS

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


def draw_lateness(figures, device, path):
    chart = Figure(figsize=(11, 3.6), layout="constrained")
    lengths = [length for length, _ in FIXED_LENGTHS]
    panels = {"median_us": "Median lateness beyond polling, µs", "cpu_percent": "CPU, % of a core"}
    for axes, (key, title) in zip(chart.subplots(1, 2), panels.items(), strict=True):
        for wait, colour in (("auto", "#2a7f3f"), ("spin", "#9aa3ad")):
            for work, name, line in (("kernel", "kernel", "-"), ("captured", "captured", "--")):
                points = [figures[f"lateness.{work}.{n}_{n}.{wait}.{key}"] for n in lengths]
                axes.plot(lengths, points, f"o{line}", color=colour, label=f'{name}, wait="{wait}"')
        axes.set_xscale("log")
        axes.set_xticks(lengths, [f"{length / 1000:g}" for length in lengths])
        axes.minorticks_off()
        axes.set_xlabel("length of the work, ms")
        axes.set_title(f"{title}\n(less is better)", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    chart.axes[0].legend(frameon=False)
    chart.suptitle(f"Waiting for longer work, {device}")
    chart.savefig(path, dpi=110, metadata={"Software": None})
