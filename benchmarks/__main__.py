"""Runs every benchmark, each in a process of its own, and then rewrites the published figures."""

import subprocess
import sys

from aiogpu._devices.cuda.discovery import gpu_present
from benchmarks import report

if not gpu_present():
    sys.exit("The benchmarks compare aiogpu with CuPy, so they need an NVIDIA GPU.")
for name in report.BENCHMARKS:
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
report.main()
