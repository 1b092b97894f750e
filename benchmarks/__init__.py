"""Benchmarks. Run each with `python -m benchmarks.NAME`."""

import argparse


def parser_for(doc: str | None, *, rounds: int = 0) -> argparse.ArgumentParser:
    """Return a benchmark's argument parser, with a --rounds flag if it has a default."""
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    if rounds:
        parser.add_argument("--rounds", type=int, default=rounds, choices=range(1, 101), metavar="N")
    return parser
