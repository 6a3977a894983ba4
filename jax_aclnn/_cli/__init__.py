"""The command line: ``python -m jax_aclnn <command>``."""

import argparse
import sys
from collections.abc import Sequence

from jax_aclnn import _settings
from jax_aclnn._cli import demo, doctor, selftest

_COMMANDS = {"demo": demo, "doctor": doctor, "selftest": selftest}


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 on success, 1 if a check failed and 2 if the command could not run."""
    parser = argparse.ArgumentParser(
        prog="python -m jax_aclnn", description="Huawei's Ascend operators as JAX primitives."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    options = parser.parse_args(argv)
    try:
        if options.command != "doctor":  # which reports it with the rest
            _settings.current()
    except ValueError as error:
        parser.exit(2, f"{options.command}: {error}\n")
    try:
        return _COMMANDS[options.command].run(options)
    except RuntimeError as error:
        print(f"{options.command}: {error}", file=sys.stderr)
        return 2
