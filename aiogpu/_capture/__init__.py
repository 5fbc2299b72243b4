"""`gpu.capture`: a function turned into graphs, which the pump replays for batches of calls."""
