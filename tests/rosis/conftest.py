import pytest

from surg.pipeline.runner import Runner
from tests.rosis.bars import make_bars, recipe_with


@pytest.fixture
def bars():
    return make_bars()


@pytest.fixture
def run(bars):
    """Return a function that runs the tiny recipe with some values changed, on one runner."""
    runner = Runner()
    return lambda values=None: runner.run(recipe_with(values).plan(bars, "float32"))
