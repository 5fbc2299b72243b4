"""An image service to copy. Start it with `python -m examples.service`."""
