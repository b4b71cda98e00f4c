"""Loading a model, and checking it against the reference logits stored in the bundle."""

import contextlib
from pathlib import Path

from edgespec.device.host import has_nvidia_card
from edgespec.errors import BundleError, DataError, OptionError, SchemaError
from edgespec.load_options import DRAFTER_FILES, LoadOptions, Location
from edgespec.loading import load_with
from edgespec.model import Model


def load_checked(bundle: Location, options: LoadOptions) -> Model:
    """What no restart would mend is an OptionError, whose exit status tells systemd to give up."""
    try:
        model = load_with(bundle, options)
    except (BundleError, DataError) as error:
        paths = {key: getattr(options, key) for key in (*DRAFTER_FILES, "embedding_bundle")}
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
