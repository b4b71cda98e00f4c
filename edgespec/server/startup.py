"""From settings to a model that has given its known answer."""

import contextlib
from pathlib import Path

from edgespec.device.host import has_nvidia_card
from edgespec.errors import BundleError, DataError, OptionError, SchemaError
from edgespec.loading import load
from edgespec.model import Model
from edgespec.server.settings import Settings


def load_checked(settings: Settings) -> Model:
    """What no restart would mend is an OptionError, whose exit status tells systemd to give up."""
    assert settings.bundle is not None
    try:
        model = load(
            settings.bundle,
            backend=settings.backend,
            threads=settings.threads,
            context=settings.context,
            drafter=settings.drafter,
            tree_size=settings.tree_size,
            drafter_state=settings.drafter_state,
            datastore=settings.datastore,
            draft_model=settings.draft_model,
            dense_experts=settings.dense_experts,
            prefix_cache_mb=settings.prefix_cache_mb,
            max_celsius=settings.max_celsius,
            record=settings.record,
        )
    except (BundleError, DataError) as error:
        keys = ("drafter_state", "datastore", "draft_model")
        paths = {key: getattr(settings, key) for key in keys}
        named = (key for key, path in paths.items() if path and str(Path(path)) in str(error))
        raise OptionError(f"{next(named, 'bundle')}: {error}") from error
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(model.close)
        model.check()
        # A model whose tokenizer llguidance cannot read still serves free text.
        with contextlib.suppress(SchemaError):
            model.input_processor.grammars.prepare()
        on_failure.pop_all()
    return model


def backend_problem(asked: str, model: Model) -> str | None:
    if asked != "cpu" and not model.on_gpu and has_nvidia_card():
        return "This machine's GPU is not used; `edgespec doctor` says why."
    if asked == "auto" and model.backend == "cuda":
        return "TensorRT failed, so the cuda backend runs; the log of this start says why."
    return None
