"""Each module here defines one or more `Family`, and is found by being here."""

import importlib
import pkgutil

from edgespec_export.family import Family

_MODULES = [importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)]
FAMILIES: dict[str, Family] = {family.name: family for m in _MODULES for family in m.FAMILIES}
