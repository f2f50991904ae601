"""Compare training runs."""

import argparse
import math
import os
import re
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from fulmen._support.text import printable
from fulmen.browsing import seeds, table
from fulmen.browsing.comparing import find_runs
from fulmen.run_folder.storage import Storage


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("fulmen", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    listing = commands.add_parser("ls", help="one row for each run, with the settings in which they differ")
    listing.add_argument("folders", nargs="+", metavar="FOLDER", help="a run, a folder with runs under it, or a URL")
    listing.add_argument("--sort", default="run", metavar="COLUMN", help="a column, or any logged value")
    listing.add_argument("--reverse", action="store_true", help="the greatest first")
    listing.add_argument("--json", action="store_true", help="all values, in full")
    plotting = commands.add_parser("plot", help="draw the runs' curves together")
    plotting.add_argument("folders", nargs="+", metavar="RUN", help="a run, a folder with runs under it, or a URL")
    plotting.add_argument("--output", type=Path, required=True, metavar="FILE", help="a .png, .svg or .pdf")
    plotting.add_argument("--values", metavar="REGEX", help="draw only the values whose names have a match")
    for command in (listing, plotting):
        command.add_argument("--average-seeds", action="store_true", help="join runs that differ only in their seed")
    comparing = commands.add_parser("diff", help="how two runs differ, and the first update at which they part")
    comparing.add_argument("folders", nargs=2, metavar="RUN", help="a run's folder, or a URL")
    comparing.add_argument("--json", action="store_true", help="all values, in full")
    args = parser.parse_args(arguments)
    try:
        if args.command == "ls":
            print(_listing(args), flush=True)
        elif args.command == "diff":
            from fulmen.browsing import diff  # NumPy is slow to import.

            comparison = diff.compare(*map(Storage, args.folders))
            print(diff.as_json(comparison) if args.json else diff.as_table(comparison), flush=True)
        else:
            from fulmen.browsing.plot import draw

            values = args.values and re.compile(args.values)
            draw(find_runs(args.folders), args.output, values, averages_seeds=args.average_seeds)
    except BrokenPipeError:  # As after `| head`.
        os._exit(128 + signal.SIGPIPE)
    except (ValueError, OSError, re.error) as error:
        option = "--values: " if isinstance(error, re.error) else ""
        sys.exit(f"fulmen: {option}{printable(error)}")


def _listing(args: argparse.Namespace) -> str:
    runs = find_runs(args.folders)
    also, groups = [re.sub("^(best|last) ", "", args.sort)], seeds.groups_of(runs) if args.average_seeds else None
    if groups:
        runs = [seeds.without_seeds(group[0]) for group in groups]
    columns = table.columns_of_groups(groups, also) if groups else table.columns_of(runs, also)
    order = table.order_by(columns, args.sort, reverse=args.reverse)
    is_bounded = sys.stdout.isatty() or "COLUMNS" in os.environ
    width = shutil.get_terminal_size().columns if is_bounded else math.inf
    return table.as_json(runs, order, groups) if args.json else table.as_table(runs, columns, order, width)
