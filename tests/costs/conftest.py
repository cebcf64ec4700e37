import pytest

from trainer_plugins.costs import isolated_registry


@pytest.fixture(autouse=True)
def empty_registry():
    with isolated_registry():
        yield
