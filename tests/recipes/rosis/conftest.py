from tests.rosis.conftest import bars, run  # noqa: F401 (fixtures)
