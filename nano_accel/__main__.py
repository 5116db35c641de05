"""Alone, it describes this machine and recommends flags. `run` accelerates an untouched script."""

from __future__ import annotations

import argparse

from nano_accel.command import run


def main() -> None:
    parser = argparse.ArgumentParser("python -m nano_accel", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    running = commands.add_parser("run", help="run a script or a module", allow_abbrev=False)
    run.add_arguments(running)
    given = parser.parse_args()
    if given.command:
        return run.main(running, given)
    from nano_accel.command import machine  # not above: a script must come before torch's import

    return print(machine.description())


if __name__ == "__main__":
    main()
