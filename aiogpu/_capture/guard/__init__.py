"""Learns which Python state a captured function depends on, and notices when that changes."""
