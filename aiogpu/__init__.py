"""Await GPU work as you await a socket."""
