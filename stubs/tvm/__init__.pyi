# The IR classes that this project uses, so that mypy checks their fields and constructors.
# They are also the checklist for a port: tests/test_structure.py compares them with TVM's.

from typing import Any

from . import ir as ir
from . import tirx as tirx

class DataType:
    bits: int
    lanes: int
    def __init__(self, name: str) -> None: ...
    def __eq__(self, other: object) -> bool: ...
    def with_lanes(self, lanes: int) -> DataType: ...

def __getattr__(name: str) -> Any: ...
