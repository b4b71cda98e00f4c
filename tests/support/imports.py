"""What the tests of GGUF, quantised checkpoints and adapters share."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from edgespec import ExportError
from edgespec.bundle.reader import Bundle
from edgespec.bundle.reference import run_graph
from edgespec_export import export_bundle
from tests.support import checkpoints
from tests.support.quantisers import LOGITS, TOKENS

VECTORS = Path(__file__).parents[1] / "export" / "vectors"


@dataclass
class Exported:
    bundle: Bundle
    report: str

    def error(self, expected, tokens=TOKENS):
        """The largest in any logit, against a model's or against given ones."""
        if isinstance(expected, torch.nn.Module):
            with torch.no_grad():
                expected = expected(torch.tensor([tokens])).logits[0]
        # A cache of fp16 would hide small faults in the weights.
        graph = replace(self.bundle.read_graph(), cache_bits=32)
        logits = run_graph(graph, self.bundle.weights, tokens)
        return np.abs(logits - expected.numpy()).max()

    @property
    def results(self):
        """Such as {"qkv": "int4 exact"}, where all layers fared alike."""
        rows = [re.split(r"\s{2,}", line) for line in self.report.splitlines()[1:-1]]
        assert len({row[0] for row in rows}) == len(rows)
        return {row[0]: f"{row[2]} {row[3]}" for row in rows}


def export(model, folder, weights=None, **options):
    reports = []
    export_bundle(str(model), folder / "bundle", weights, report=reports.append, **options)
    return Exported(Bundle(folder / "bundle"), "".join(reports))


def assert_refused(model, folder, pattern, **options):
    with pytest.raises(ExportError, match=pattern) as caught:
        export(model, folder, **options)
    assert "; " in str(caught.value)
    assert "\n" not in str(caught.value)
    assert not (folder / "bundle").exists()


def read_vector(name, vectors=VECTORS):
    """The config, the tensors, and the logits that the format's own library computes."""
    with safetensors.safe_open(vectors / f"{name}.safetensors", "pt") as file:
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        return json.loads(file.metadata()["config"]), tensors, tensors.pop(LOGITS)


def save_checkpoint(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    checkpoints.save_byte_level_tokenizer(folder)
    return folder
