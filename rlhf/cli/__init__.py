"""The `rlhf` command. Nothing heavy is imported until a command runs."""

import argparse
import sys
from collections.abc import Sequence

from rlhf import __version__
from rlhf.cli import flags
from rlhf.console import printable
from rlhf.errors import RLHFError

_COMMANDS = {
    "train": "Train a model.",
    "check": "Show what `train` would train on, without training.",
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rlhf", description="Post-train language models.")
    parser.add_argument("--version", action="version", version=f"rlhf {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        flags.add_to(
            commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options, unknown = build_parser().parse_known_args(arguments)
    try:
        request = flags.read(options, unknown)
        from rlhf.cli import commands

        getattr(commands, options.command)(request)
    except RLHFError as error:
        print(printable(str(error)), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
