from typing import Any


def fitted(version: Any, oracles: Any) -> Any:
    return version
