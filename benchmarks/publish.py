"""Makes the docs' table and plot from a GPU's results: python -m benchmarks.publish FILE."""

import argparse
import json
from pathlib import Path

from .plots import plot_speeds
from .run import table


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("results", type=Path, metavar="FILE", help="the JSON that run.py wrote")
    path = parser.parse_args(arguments).results
    results = json.loads(path.read_bytes())
    plot_speeds(results, path.with_suffix(".svg"))
    print(table(results), f"\nWrote {path.with_suffix('.svg')}", sep="\n")


if __name__ == "__main__":
    main()
