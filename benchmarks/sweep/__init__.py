"""Captures many architectures as their libraries ship them, and checks their answers."""
