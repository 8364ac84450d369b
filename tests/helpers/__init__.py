"""Holds all that the tests share. This module must not import TVM, as the stand-in loads first."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
"""The folder that holds ``tests``, ``docs`` and ``benchmarks``. The package may be elsewhere."""
