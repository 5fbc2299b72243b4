"""Two servers of real models, built on `gpu.capture`."""
