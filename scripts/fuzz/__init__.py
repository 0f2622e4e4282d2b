"""Mutation fuzzers for the parsers. Run one with `python -m scripts.fuzz.NAME SECONDS`."""
