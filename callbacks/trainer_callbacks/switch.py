"""Turns the callbacks on from the environment."""

from typing import Any


def lightning_callbacks() -> list[Any]:
    """The callbacks that every Lightning `Trainer` gets."""
    return []
