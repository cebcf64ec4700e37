import os
import sys

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def nothing_is_left_installed():
    yield
    if "torch" in sys.modules:
        from tests.leftovers import installed

        assert installed() == []
