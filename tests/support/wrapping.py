"""Putting a test's own behaviour around a backend."""

import dataclasses

from edgespec import loading, opening
from edgespec.backends.base import Backend
from edgespec.backends.cpu.build import CpuBuilder


class Wrapper:
    """A `Backend` that leaves to another whatever a subclass does not define."""

    # So that its steps pass through the wrapper too.
    append = Backend.append

    def __init__(self, backend):
        self.inner = backend

    def __getattr__(self, name):
        return getattr(self.inner, name)


class _BeforeEachStep(Wrapper):
    def __init__(self, backend, action):
        super().__init__(backend)
        self._action = action

    def prefill(self, *arguments, **options):
        self._action()
        return self.inner.prefill(*arguments, **options)

    def verify(self, *arguments, **options):
        self._action()
        return self.inner.verify(*arguments, **options)


def before_each_cpu_step(action, set_attribute=setattr):
    """In every build that is opened from now on, also while a new one is checked."""
    open_build = CpuBuilder.open
    set_attribute(CpuBuilder, "open", lambda *a, **k: _BeforeEachStep(open_build(*a, **k), action))


def wrap_loaded_models(wrap, set_attribute=setattr):
    """From now on, `edgespec.load` decodes with `wrap(target)` for the target's backend."""

    def open_model(*arguments, **options):
        target = opening.open_model(*arguments, **options)
        return dataclasses.replace(target, backend=wrap(target))

    set_attribute(loading, "open_model", open_model)
