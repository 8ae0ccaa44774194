import pytest


@pytest.fixture(params=["anywhere", pytest.param("dry", marks=pytest.mark.dry)])
def _also_dry():
    """For a test that reads no values: it runs where the others do, and on the dry GPU too."""
