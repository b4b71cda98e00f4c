"""What NVIDIA's tools watch: `python -m benchmarks.gpu_probe.workloads SETTINGS NAME [ROWS]`."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_probe.lab import BITS, Lab
from benchmarks.gpu_probe.stages import Settings
from benchmarks.gpu_probe.steps import draft, random_tokens, run_step
from edgespec.backends.cuda.backend import GpuBackend
from edgespec.backends.cuda.bandwidth import read_launch
from edgespec.sampling import GREEDY, Rule, Sampling
from edgespec.selftest import random_layers
from edgespec.selftest.random_layers import DeltaShape
from edgespec.selftest.random_model import ExpertShape, RandomModel
from edgespec.selftest.shapes import GROUP_SIZES

#: A tool can report no errors without having run its program.
DONE = "The workload has ended."


def tiny_model(lab: Lab, folder: Path) -> RandomModel:
    """With the main model's heads, and each kind of operator."""
    head_dim = lab.sizes.shapes[lab.sizes.main].head_dim
    model = RandomModel(folder, BITS, GROUP_SIZES[BITS], 256, 300, table_bits=8)
    model.add_shared_direction().add_attention(4, 1, head_dim, qk_norm=True).add_mlp(200)
    stream, delta = model.newest, DeltaShape(1, 2)
    model.add_linear(delta.convolved_width + delta.output_width, expands=True)
    random_layers.add_delta_net(model, delta, stream)
    random_layers.add_shared_attention(model, random_layers.kv_caches(model), 0, window=100)
    random_layers.add_gate(model, stream, model.hidden, residual=stream)
    model.add_experts(ExpertShape(7, 24)).add_experts(ExpertShape(4, 40, top_k=2))
    return model.finish(model.table)


def every_kernel(lab: Lab) -> None:
    sizes = lab.sizes
    with tempfile.TemporaryDirectory(dir=lab.work) as folder:
        model = tiny_model(lab, Path(folder))
        with contextlib.closing(model.open(lab, sizes.capacity)) as backend:
            assert isinstance(backend, GpuBackend)
            context = random_tokens(backend, sizes.contexts[0] - 1)
            backend.append(context)
            go_back = backend.bookmark(len(context))
            sampled = Rule(Sampling(temperature=0.7, top_k=20, top_p=0.8), logit_bias={1: 2.0})
            for turn, rows in enumerate(sizes.rows):
                tree = draft(backend, rows)
                backend.verify(tree, sampled if turn % 2 else GREEDY)
                backend.keep(tree.path_to(rows - 1))
            go_back()
            backend.prefill(random_tokens(backend, 65), 0, sampled)


def planted_fault(lab: Lab) -> None:
    """Reads an allocation's padding, which harms nothing, but which memcheck must notice."""
    with lab.device_with("read_memory") as device:
        device.launch(read_launch(device.allocate(1024 - 16), 1024, device.allocate(4)))
        device.wait()


def one_step(lab: Lab, rows: int) -> None:
    """After the chunks of the longest context."""
    with lab.opened(lab.sizes.main) as backend:
        backend.append(random_tokens(backend, lab.sizes.contexts[-1]))
        run_step(backend, rows)


if __name__ == "__main__":
    settings, name, *rows = sys.argv[1:]
    lab = Lab(Settings(**json.loads(settings)))
    if name == "one_step":
        one_step(lab, int(*rows))
    else:
        {"every_kernel": every_kernel, "planted_fault": planted_fault}[name](lab)
    print(DONE)
