"""Reads PTX, cubins and saved modules."""
