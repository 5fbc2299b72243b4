"""Rewrites the published tables and charts from the recorded results.

A table stands between `<!-- NAME -->` and `<!-- end -->`, where NAME is a function in `tables`.
"""

import json
import re
from pathlib import Path

from benchmarks import harness
from benchmarks.tables import libraries, services, stress, summary, throughput, waiting

BENCHMARKS = (
    "models",
    "model_servers",
    "run",
    "awaiting",
    "scaling",
    "arguments",
    "triton_kernels",
    "lateness",
    "batches",
    "batcher",
    "pipeline",
    "transfers",
    "adam",
    "service",
    "pool",
    "control",
    "fairness",
    "stalls",
    "ordering",
    "soak",
)
ROOT = Path(__file__).parent.parent
PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md")
_MODULES = (libraries, services, stress, summary, throughput, waiting)
_TABLES = {name: each for module in _MODULES for name, each in vars(module).items()}
_BLOCK = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.S)


def read_results():
    figures, machines = {}, []
    for name in BENCHMARKS:
        record = json.loads((harness.RESULTS / f"{name}.json").read_text())
        figures |= {f"{name}.{key}": value for key, value in record["figures"].items()}
        machines.append(record["machine"])
    if any(machine != machines[0] for machine in machines):
        raise SystemExit("The results are from different machines. Run `make bench` again.")
    return figures, machines[0]


def rewritten(page):
    figures, machine = read_results()
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())

    def block(match):
        if match[1] == "machine":
            text = f"Measured on an {machine['device']} with {machine['cores']} cores: {versions}."
        else:
            text = _TABLES[match[1]](figures)
        return f"<!-- {match[1]} -->\n{text}\n<!-- end -->"

    return _BLOCK.sub(block, page.read_text())


def main():
    from benchmarks import chart

    for page in PAGES:
        page.write_text(rewritten(page))
    figures, machine = read_results()
    chart.draw(figures, machine["device"], ROOT / "docs" / "performance.png")
    chart.draw_lateness(figures, machine["device"], ROOT / "docs" / "lateness.png")


if __name__ == "__main__":
    main()
