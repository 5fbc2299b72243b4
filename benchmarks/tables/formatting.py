"""Writes figures and tables in Markdown."""

_UNITS = {"us": " µs", "ms": " ms", "percent": "%", "gb_per_s": " GB/s", "mib": " MiB", "s": " s"}


def number(value):
    """With two significant digits, since repeats agree on no more."""
    rounded = float(f"{value:.2g}")
    if abs(rounded) >= 1e6:
        return f"{rounded / 1e6:.2g}M"
    if abs(rounded) >= 100_000:
        return f"{rounded / 1000:.0f}k"
    if abs(rounded) >= 10 or value == int(value):
        return f"{rounded:,.0f}"
    return f"{rounded:#.2g}"


def ratio(value):
    return f"{number(value)}×"  # noqa: RUF001


def show(figures, key):
    value, measure = figures[key], key.rpartition(".")[2]
    if measure == "count":
        return f"{value:,.0f}"
    if measure.endswith("_us") and value >= 1000:
        return f"{number(value / 1000)} ms"
    if measure.endswith("per_s") and not measure.endswith("gb_per_s"):
        return f"{number(value)}/s"
    unit = next((text for end, text in _UNITS.items() if f"_{measure}".endswith(f"_{end}")), "")
    return number(value) + unit


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def listing(figures, header, rows):
    """`rows` has a title for each figure's key."""
    return table(header, [[title, show(figures, key)] for key, title in rows.items()])


def grid(figures, corner, rows, columns, pattern):
    """Each cell is the figure at `pattern`, filled in with its row's and its column's key.

    In a column's key, `{}` stands for the row's.
    """
    body = [
        [
            title,
            *(show(figures, pattern.format(row=row, column=key.format(row))) for key in columns),
        ]
        for row, title in rows.items()
    ]
    return table([corner, *columns.values()], body)


def versus(figures, rows):
    """Each row is a title, aiogpu's figure, the peer's, and the peer's name."""
    body = []
    for title, ours, theirs, peer in rows:
        quotient = figures[ours] / figures[theirs]
        speed = ratio(quotient if ours.endswith("per_s") else 1 / quotient)
        body.append([title, show(figures, ours), f"{show(figures, theirs)}, {peer}", speed])
    return table(["work", "aiogpu", "peer", "speed-up"], body)
