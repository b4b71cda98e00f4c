"""How a model is loaded. `edgespec.load`, the commands and the server all go through this."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from edgespec.backends.select import check_backend
from edgespec.bundle.own_head import NO_HEAD, head_within
from edgespec.device.pacing import check_max_celsius
from edgespec.drafters.base import Drafter
from edgespec.drafters.draft_model import DraftModel
from edgespec.drafters.merged import MergedRacer
from edgespec.drafters.select import (
    DEFAULT_DRAFTER,
    DRAFTERS,
    drafter_class,
    drafters_for,
    readers_of,
)
from edgespec.errors import OptionError
from edgespec.ranges import check_integer
from edgespec.storage.paths import cache_home, user_path
from edgespec.tree import MAX_TREE_ROWS

Location = str | os.PathLike[str]
#: A name, a drafter, or what makes one.
DrafterChoice = str | Drafter | Callable[[], Drafter]

#: The options that name a file for a drafter.
DRAFTER_FILES = ("drafter_state", "datastore", "draft_model", "draft_head")

_LACKING = {
    "datastore": "a corpus; index one with `edgespec datastore`, and pass it as --datastore",
    "draft_model": "a model; pass a bundle as --draft-model",
    "draft_head": "a head; make one with `edgespec train`, and pass it as --draft-head",
}


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """Making one raises OptionError for any mistake that can be seen without the model."""

    backend: str = "auto"
    threads: int | None = None
    context: int | None = None
    drafter: DrafterChoice | None = None
    #: Further drafters that will run on the same model, as in a benchmark.
    other_drafters: tuple[str, ...] = ()
    tree_size: int | str = "auto"
    drafter_state: Location | None = None
    datastore: Location | None = None
    draft_model: Location | None = None
    draft_head: Location | None = None
    #: Whether `load` may take the bundle's own, if there is no other.
    uses_own_head: bool = True
    embedding_bundle: Location | None = None
    dense_experts: bool = False
    prefix_cache_mb: int | str = 0
    max_celsius: float | None = None
    record: bool = True
    #: Whether cached builds are made again.
    rebuild: bool = False
    #: The folder of exports and builds.
    cache: Path = field(default_factory=cache_home)

    def __post_init__(self) -> None:
        if str(self.draft_head) == NO_HEAD:
            vars(self).update(draft_head=None, uses_own_head=False)
        self._check_drafters()
        fixed_tree_size(self.tree_size)
        if self.prefix_cache_mb != "auto":
            check_integer("prefix_cache_mb", self.prefix_cache_mb, 0)
        if self.max_celsius is not None:
            check_max_celsius(self.max_celsius)
        check_threads(self.threads)
        check_backend(self.backend)
        if not isinstance(self.dense_experts, bool):
            raise OptionError(f"dense_experts is {self.dense_experts!r}; give True or False.")
        check_context(self.context)

    @property
    def chosen_drafter(self) -> DrafterChoice:
        # A benchmark names both, to compare them.
        if self.draft_head and self.drafter in (None, DEFAULT_DRAFTER) and not self.other_drafters:
            return MergedRacer.name
        if self.drafter is not None:
            return self.drafter
        # There a drafter can change the text. A file for one is a request for it.
        if self.backend == "onnxruntime" and not any(getattr(self, f) for f in DRAFTER_FILES):
            return "none"
        return DraftModel.name if self.draft_model else DEFAULT_DRAFTER

    @property
    def all_drafters(self) -> tuple[DrafterChoice, ...]:
        return (self.chosen_drafter, *self.other_drafters)

    @property
    def wants_own_head(self) -> bool:
        return self.uses_own_head and self.chosen_drafter == DEFAULT_DRAFTER

    def has_reader_of(self, file: str) -> bool:
        if _is_custom(self.chosen_drafter) and file == "drafter_state":
            return True
        return any(name in readers_of(file) for name in self._named_drafters())

    def _named_drafters(self) -> list[DrafterChoice]:
        return [d for d in self.all_drafters if not _is_custom(d)]

    def check_head_method(self, method: str) -> None:
        usable = drafters_for(method)
        for name in self._named_drafters():
            if name in readers_of("draft_head") and name not in usable:
                raise OptionError(
                    f"The drafter {name} cannot use {self.draft_head}, whose method is {method}; "
                    f"choose from {', '.join(usable)}."
                )

    def _check_drafters(self) -> None:
        """Each drafter must have what it needs, and each file a drafter that reads it."""
        for name in self._named_drafters():
            for file in drafter_class(name).needs:
                if not getattr(self, file):
                    raise OptionError(f"The drafter {name} needs {_LACKING[file]}.")
        for file in DRAFTER_FILES:
            if getattr(self, file) and not self.has_reader_of(file):
                # The others read a file only together with another.
                readers = [n for n in readers_of(file) if set(DRAFTERS[n].needs) <= {file}]
                readers = [n for n in readers if not DRAFTERS[n].head_methods]
                raise OptionError(
                    f"--{file.replace('_', '-')} would not be used; leave it out, or choose "
                    f"{' or '.join(readers)} as the drafter."
                )


def needed_head(bundle: Location, drafters: Iterable[object]) -> Path | None:
    """The bundle's own, if one of these cannot do without a head."""
    is_needed = any(name in readers_of("draft_head") for name in drafters)
    return head_within(user_path(bundle)) if is_needed else None


def _is_custom(choice: object) -> bool:
    return isinstance(choice, Drafter) or callable(choice)


def check_threads(threads: int | None) -> int | None:
    return None if threads is None else check_integer("threads", threads, 1, 256)


def check_context(context: int | None) -> int | None:
    return None if context is None else check_integer("context", context, 2)


def fixed_tree_size(tree_size: int | str) -> int | None:
    if tree_size == "auto":
        return None
    if isinstance(tree_size, str):
        raise OptionError(
            f"tree_size (--tree-size) is {tree_size!r}; give auto, or 1 to {MAX_TREE_ROWS} rows."
        )
    return check_integer("tree_size", tree_size, 1, MAX_TREE_ROWS)
