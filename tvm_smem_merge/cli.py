"""The command line. It imports TVM only once there is work to do."""

from __future__ import annotations

import argparse
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tvm-smem-merge", description="Packs a TVM kernel's shared memory into one pool."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="build a GEMM with and without the merge")
    parser.parse_args(arguments)
    from . import demo

    print(demo.text())
    return 0
