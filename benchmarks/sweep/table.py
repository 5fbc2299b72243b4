"""`python -m benchmarks.sweep.table` prints the recorded sweep as the manual's table."""

import collections
import json

from benchmarks import harness


def table(record):
    cells = collections.defaultdict(lambda: ([], []))
    for name, row in record["architectures"].items():
        library, _, model = name.partition("/")
        title = f"{library} {record['machine']['versions'][library]}, {row['kind']}"
        cells[title][row["outcome"] != "captured"].append(model)
    rows = (f"| {title} | {', '.join(a)} | {', '.join(b)} |" for title, (a, b) in cells.items())
    return "\n".join(["| models | captured | not captured |", "|---|---|---|", *rows])


if __name__ == "__main__":
    print(table(json.loads((harness.RESULTS / "sweep.json").read_text())))
