"""Each module here defines a `Method`, and is found by being here."""

import importlib
import pkgutil

from edgespec_export.heads.method import Method

_MODULES = [importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)]
METHODS: dict[str, Method] = {module.METHOD.name: module.METHOD for module in _MODULES}
