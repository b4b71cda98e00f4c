"""A head's checkpoint, which keeps account of the tensors that have been used."""

import dataclasses
import re
from dataclasses import dataclass, field

import torch

from edgespec.bundle.manifest import MANIFEST_FILE
from edgespec.errors import ExportError
from edgespec.storage.hub_names import hub_name
from edgespec.storage.paths import user_path
from edgespec_export.finding import find_gguf
from edgespec_export.heads.settings import Settings
from edgespec_export.heads.signs import (
    ADAPTER_FOLDERS,
    ASSISTANTS,
    MTP_PREFIX,
    ORDERING,
    says_head,
    states_mtp,
)
from edgespec_export.hub import ADAPTER_CONFIG, CONFIG, Folder, Repository
from edgespec_export.json_files import read_json
from edgespec_export.parts import Size
from edgespec_export.tensor_files import MODEL_FILES, read_tensors
from edgespec_export.tokenizer import has_tokenizer

_MEDUSA_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_VOCABULARY_MAPS = ("d2t", "t2d", ORDERING)
_OF_A_QUANTISER = re.compile(r"\.(qweight|qzeros|scales|weight_(packed|scale\w*)|absmax)$")
_MTP_FIELDS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")
_OTHER_MTP = "an MTP head, or a model with one, of another family than Qwen3.5"
_SPECULATORS_TYPES = (None, "eagle3", "dflash", "dspark")
_AGAIN = "correct config.json, or download the checkpoint again"


@dataclass(frozen=True)
class HeadCheckpoint:
    name: str
    settings: Settings
    tensors: dict[str, torch.Tensor]
    #: For adapters that have a config.json of their own, by their prefix.
    own_settings: dict[str, Settings] = field(default_factory=dict)
    #: Of the names that its methods take.
    prefix: str = ""
    used: set[str] = field(default_factory=set)

    def within(self, prefix: str) -> "HeadCheckpoint":
        settings = self.own_settings.get(prefix, self.settings)
        return dataclasses.replace(self, settings=settings, prefix=self.prefix + prefix)

    def has(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def any_shape(self, name: str, dimensions: int) -> torch.Tensor:
        name = self.prefix + name
        if name not in self.tensors:
            raise ExportError(f"{self.name} has no tensor {name}, which it needs; {_AGAIN}.")
        tensor = self.tensors[name]
        if tensor.ndim != dimensions or not tensor.numel():
            raise ExportError(
                f"Tensor {name} has the impossible shape {list(tensor.shape)}; {_AGAIN}."
            )
        self.used.add(name)
        return tensor

    def take(self, name: str, *sizes: Size) -> torch.Tensor:
        tensor, shape = self.any_shape(name, len(sizes)), [size.length for size in sizes]
        if list(tensor.shape) != shape:
            fields = ", ".join(dict.fromkeys(size.fields for size in sizes))
            raise ExportError(
                f"Tensor {self.prefix}{name} has the shape {list(tensor.shape)}, but config.json "
                f"({fields}) calls for {shape}; {_AGAIN}."
            )
        return tensor

    def skip(self, start: str) -> bool:
        """Returns whether any tensor's name has this start."""
        names = {name for name in self.tensors if name.startswith(self.prefix + start)}
        self.used.update(names)
        return bool(names)

    def check_all_used(self, layout: str) -> None:
        if unused := self.tensors.keys() - self.used:
            raise ExportError(
                f"{self.name} has a tensor {min(unused)} that {layout} with this config.json does "
                "not account for; correct config.json, or choose an unmodified head."
            )


def open_checkpoint(name: str, revision: str | None) -> HeadCheckpoint:
    if file := find_gguf(name, revision):
        if not file.has_mtp:
            raise ExportError(
                f"{name} holds no MTP head, the only kind that edgespec reads from GGUF; "
                "give the head's original checkpoint."
            )
        return HeadCheckpoint(file.name, Settings(file.fields), file.mtp_tensors())
    folder = _find(name, revision)
    if not (folder.path / CONFIG).exists():
        return _checked(_two_adapters(name, folder))
    settings = Settings(read_json(folder.path / CONFIG))
    if states_mtp(settings.top):
        if not (own := read_tensors(folder, start=MTP_PREFIX)):
            raise ExportError(
                f"{name} has no {MTP_PREFIX}* tensors, so its MTP head was left out when it was "
                "saved; give the checkpoint that it was made from."
            )
        return _in_floats(HeadCheckpoint(folder.name, settings, dict(own)))
    if str(settings.top.get("model_type")) in ASSISTANTS:
        return _in_floats(HeadCheckpoint(folder.name, settings, dict(read_tensors(folder))))
    _refuse_by_config(name, settings)
    is_deep = settings.get("num_hidden_layers", 1) != 1
    if not says_head(settings.top) and is_deep and has_tokenizer(folder.path):
        raise _is_a_model(name)
    files = _MEDUSA_FILES + MODEL_FILES if settings.get("medusa_num_heads") else MODEL_FILES
    tensors = {
        key.removeprefix("medusa_head."): tensor
        for key, tensor in read_tensors(folder, files).items()
    }
    return _checked(HeadCheckpoint(folder.name, settings, tensors))


def unsupported(name: str, what: str) -> ExportError:
    return ExportError(
        f"{name} is {what}, which edgespec does not implement; choose an EAGLE-3, DFlash or "
        "DSpark head for this model, or make a head with `edgespec train`."
    )


def _find(name: str, revision: str | None) -> Folder:
    if hub_name(name):
        return Repository(name, revision)
    if not (path := user_path(name)).is_dir():
        raise ExportError(
            f"{name} is neither a folder nor a Hub id; give the folder that holds the draft "
            "head's config.json and its weights, or an id such as AngelSlim/Qwen3-1.7B_eagle3."
        )
    if (path / MANIFEST_FILE).exists() and not (path / CONFIG).exists():
        raise ExportError(
            f"{name} has been exported already; give the draft head's own checkpoint, and its "
            "target's bundle as --for."
        )
    return Folder(path)


def _two_adapters(name: str, folder: Folder) -> HeadCheckpoint:
    """CATS's authors train each adapter into a folder of its own."""
    if (folder.path / ADAPTER_CONFIG).exists():
        raise ExportError(f"{name} is a LoRA adapter and no draft head; leave out --for.")
    folder.fetch([f"{each}/{CONFIG}" for names in ADAPTER_FOLDERS.values() for each in names])
    settings, tensors = dict[str, Settings](), dict[str, torch.Tensor]()
    for role, names in ADAPTER_FOLDERS.items():
        found = next((each for each in names if (folder.path / each / CONFIG).exists()), None)
        if found is None:
            raise ExportError(
                f"{name} has no {CONFIG}; give a draft head's complete checkpoint or, for CATS, a "
                "folder with the two adapters in drafter/ and verifier/."
            )
        settings[f"{role}."] = Settings(read_json(folder.path / found / CONFIG))
        own = read_tensors(folder, [f"{found}/{file}" for file in MODEL_FILES])
        tensors |= {f"{role}.{key}": tensor for key, tensor in own.items()}
    return HeadCheckpoint(folder.name, settings["drafter."], tensors, settings)


def _refuse_by_config(name: str, settings: Settings) -> None:
    kind = settings.get("speculators_model_type")
    has_mtp = not says_head(settings.top) and any(map(settings.get, _MTP_FIELDS))
    if kind == "mtp" or has_mtp:
        raise unsupported(name, _OTHER_MTP)
    if kind == "dflash2" or "DFlash2" in settings.architectures:
        raise unsupported(name, "a DFlash 2 head")
    if kind not in _SPECULATORS_TYPES:
        raise unsupported(name, f"a speculators head of the type {kind!r}")
    if "Gemma" in settings.architectures and says_head(settings.top):
        raise unsupported(name, "a head with Gemma's layers")


def _checked(checkpoint: HeadCheckpoint) -> HeadCheckpoint:
    tensors = checkpoint.tensors
    if any(name.startswith("mtp.") for name in tensors):
        raise unsupported(checkpoint.name, _OTHER_MTP)
    if any(name.startswith("model.layers.") for name in tensors):
        raise _is_a_model(checkpoint.name)
    return _in_floats(checkpoint)


def _in_floats(checkpoint: HeadCheckpoint) -> HeadCheckpoint:
    for name, tensor in sorted(checkpoint.tensors.items()):
        is_float = tensor.dtype in _FLOATS or name in _VOCABULARY_MAPS
        if not is_float or _OF_A_QUANTISER.search(name):
            raise ExportError(
                f"{checkpoint.name} is a packed or quantised head (see its tensor {name}), which "
                "edgespec cannot read; import the float checkpoint, and quantise it with --weights."
            )
    return checkpoint


def _is_a_model(name: str) -> ExportError:
    return ExportError(
        f"{name} is a whole model and no draft head; export it without --for, and pass its bundle "
        "as --draft-model if it is to draft."
    )
