"""Prints pip constraints that pin what aiogpu needs to its floors. Name the CUDA extra, if any."""

import re
import sys
import tomllib
from pathlib import Path

settings = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
requirements = settings["build-system"]["requires"] + settings["project"]["dependencies"]
for extra, listed in settings["project"]["optional-dependencies"].items():
    if extra in sys.argv[1:] or extra not in ("cu12", "cu13"):
        requirements += listed
for requirement in requirements:
    if floor := re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", requirement):
        print(f"{floor[1]}=={floor[2]}")
