"""Supervised worker processes: what `aiogpu.Pool` and `aiogpu.ray.Pool` share."""
