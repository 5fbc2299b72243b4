"""Serves the example on loopback, until Ctrl-C or SIGTERM."""

import argparse

import uvicorn

parser = argparse.ArgumentParser(prog="python -m examples.service", description=__doc__)
parser.add_argument("--port", type=int, default=8000, help="0 picks a free one (default: 8000)")
port = parser.parse_args().port
if not 0 <= port <= 65535:
    parser.error(f"--port is {port}. Use a number from 0 to 65535.")

# On a signal uvicorn stops listening and lets open requests end. Then the runtime closes.
uvicorn.run("examples.service.app:app", host="127.0.0.1", port=port, timeout_graceful_shutdown=45)
