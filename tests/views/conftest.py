"""A browser, and a log folder with a real run, a made-up one on an accelerator, and one with hostile names."""

import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.views.runs import write_runs


@pytest.fixture(scope="session")
def logs(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("logs")
    write_runs(folder)
    return folder


@pytest.fixture(scope="module")
def browser() -> Iterator[object]:
    """One per module: Playwright keeps an event loop running in this thread for as long as it lives."""
    from tests.views.browser import chromium, chromium_path

    if chromium_path() is None:
        refuse = pytest.fail if os.environ.get("CI") else pytest.skip
        refuse("Chromium is not on PATH, and CHROMIUM does not name it.")
    with chromium() as launched:
        yield launched
