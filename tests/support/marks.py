import pytest


def exhaustive_only(*values):
    """A case of a parametrised test that runs only with --exhaustive."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)
