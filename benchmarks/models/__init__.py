"""Whole models through `gpu.capture`, beside what an expert would write by hand."""
