"""The --json flag of the commands that print a report."""

import argparse

import msgspec


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print JSON.")


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())
