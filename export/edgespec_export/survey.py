"""Checks a checkpoint's names and shapes against its blueprint, before anything slow starts."""

from collections.abc import Mapping

from edgespec.errors import ExportError
from edgespec_export.blueprint import Blueprint
from edgespec_export.refusals import Spelling


def check_tensors(
    blueprint: Blueprint, shapes: Mapping[str, tuple[int, ...]], spell: Spelling
) -> None:
    def config_behind(tensor: str) -> str:
        start = max(filter(tensor.startswith, blueprint.fields_behind), key=len, default="")
        return f"config.json ({spell(blueprint.fields_behind.get(start, 'model_type'))})"

    parts = {part.name: part for part in blueprint.parts}
    for name, part in parts.items():
        if name not in shapes:
            raise ExportError(
                f"The checkpoint has no tensor {name}, which its {config_behind(name)} calls for; "
                "correct config.json, or download the checkpoint again."
            )
        if shapes[name] != part.shape:
            fields = ", ".join(size.fields for size in part.sizes)
            raise ExportError(
                f"Tensor {name} has the shape {list(shapes[name])}, but config.json "
                f"({spell(fields)}) calls for {list(part.shape)}; "
                "correct config.json, or download the checkpoint again."
            )
    if unused := shapes.keys() - parts.keys() - blueprint.skipped:
        name = min(unused)
        raise ExportError(
            f"The checkpoint has a tensor {name} that its {config_behind(name)} does not "
            "account for; correct config.json, or choose an unmodified architecture."
        )
