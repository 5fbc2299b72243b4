"""Learns which device memory a function reads and writes by itself."""
