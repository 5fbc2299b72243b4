"""Rewrites the published tables and chart from the recorded results.

A table stands between `<!-- NAME -->` and `<!-- end -->`, where NAME is a function in `tables`.
"""

import json
import re
from pathlib import Path

from benchmarks import harness
from benchmarks.tables import libraries, services, stress, summary, throughput, waiting

# In the order of a run, with the seconds that each may take in its turn: over twice what it needs.
BENCHMARKS = {
    # These hold memory and contexts on the GPU while they wait, so they go first.
    "tokens.1b.crowd": 50,
    "tokens.135m.crowd": 50,
    "tokens.1b.steady": 30,
    "tokens.135m.steady": 30,
    "embedding_server": 60,
    "model_servers": 45,
    "pool_faults": 60,
    "compiled": 15,
    # These have not used the GPU before their turn.
    "awaiting": 70,
    "models": 210,
    "captures": 60,
    "run": 30,
    "arguments": 20,
    "lateness": 25,
    "pool": 30,
    "batches": 15,
    "transfers": 20,
    "triton_kernels": 30,
    "stalls": 25,
    "ordering": 25,
    "control": 15,
    "fairness": 15,
    "one_core": 15,
}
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


if __name__ == "__main__":
    main()
