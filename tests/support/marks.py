"""Which cases a run without --exhaustive takes."""

import pytest

from tests.support.targets import HOST_ISAS


def exhaustive_only(*values):
    """A case of a parametrised test that runs only with --exhaustive."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def is_in_sample(item):
    """Other instruction sets equal the best one bit for bit, except `portable`."""
    if item.get_closest_marker("exhaustive"):
        return False
    marker = item.get_closest_marker("other_isas_only_with")
    if not marker or item.callspec.params["isa"] in (HOST_ISAS[0], "portable"):
        return True
    return all(item.callspec.params[name] in kept for name, kept in marker.kwargs.items())


def on_backends(*sampled):
    """Parametrises the fixture `builder`. Each engine of tensorrt's takes seconds to build."""
    names = "cpu", "onnxruntime", "cuda", "tensorrt"
    cases = [name if name in (sampled or names[:3]) else exhaustive_only(name) for name in names]
    return pytest.mark.parametrize("builder", cases, indirect=True)
