"""Not built yet."""

from argparse import ArgumentParser


def add_arguments(parser: ArgumentParser) -> None:
    """Not built yet."""
