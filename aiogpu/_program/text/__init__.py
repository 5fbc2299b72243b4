"""Reads source files and the headers that they include."""
