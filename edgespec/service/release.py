"""What the service switches in one step: a bundle, with any draft head, embeddings and prompts."""

from pathlib import Path

from edgespec.bundle.embedding_bundle import EmbeddingBundle
from edgespec.bundle.head_bundle import HeadBundle, target_record
from edgespec.bundle.own_head import HEAD_FOLDER, NO_HEAD, came_with_model, chosen_head
from edgespec.bundle.reader import Bundle, bundle_id
from edgespec.drafters.select import DEFAULT_DRAFTER, readers_of
from edgespec.errors import import_extra
from edgespec.opening import open_tokenizer
from edgespec.server.settings import read_toml
from edgespec.storage.paths import user_path
from edgespec.storage.text import read_text

#: Where a kit and an installed copy have them, inside the bundle's folder.
EMBEDDING_FOLDER, WARM_FOLDER = "embedding-bundle", "warm-prompts"
WARM_FILE = f"{WARM_FOLDER}/prompts.json"


def head_to_serve(bundle: Path, given: Path | None, config: Path | None) -> Path | None:
    """The bundle's own yields to a configuration that could not use it, or names another."""
    head = chosen_head(given, bundle)
    if given or not head or not config:
        return head
    table = read_toml(config)
    named, drafter = table.get("draft_head"), table.get("drafter", DEFAULT_DRAFTER)
    is_replaced = named == NO_HEAD or ((named or "draft_model" in table) and came_with_model(head))
    is_read = drafter in (DEFAULT_DRAFTER, *readers_of("draft_head"))
    return head if is_read and not is_replaced else None


def embeddings_within(folder: Path) -> Path | None:
    return folder / EMBEDDING_FOLDER if (folder / EMBEDDING_FOLDER).exists() else None


def warm_prompts_within(folder: Path) -> Path | None:
    return folder / WARM_FILE if (folder / WARM_FILE).exists() else None


class _WarmPrompts:
    _NAME = Path(WARM_FILE).name

    def __init__(self, path: Path) -> None:
        import_extra("edgespec.server.warm_prompts", "serve", "--warm-prompts").read_warm_prompts(
            path
        )
        self._data = read_text(path).encode()
        self.id = bundle_id(self._data)

    def copy_files(self, folder: Path) -> None:
        (folder / self._NAME).write_bytes(self._data)

    def is_copied_at(self, folder: Path) -> bool:
        return (folder / self._NAME).is_file() and (folder / self._NAME).read_bytes() == self._data


class Release:
    def __init__(
        self,
        bundle: Path,
        head: Path | None,
        embeddings: Path | None,
        warm_prompts: Path | None,
        cache: Path | None = None,
    ) -> None:
        self.bundle = bundle_ = Bundle(bundle, recheck=True, cache=cache)
        self.head = HeadBundle(user_path(head), recheck=True, cache=cache) if head else None
        if self.head:
            self.head.check_is_for(
                target_record(bundle_.manifest, open_tokenizer(bundle_).fingerprint)
            )
        self._parts: dict[str, HeadBundle | EmbeddingBundle | _WarmPrompts] = {}
        if self.head:
            self._parts[HEAD_FOLDER] = self.head
        if embeddings:
            path = user_path(embeddings)
            self._parts[EMBEDDING_FOLDER] = EmbeddingBundle(path, recheck=True, cache=cache)
        if warm_prompts:
            self._parts[WARM_FOLDER] = _WarmPrompts(user_path(warm_prompts))
        ids = [bundle_.id, *(part.id for part in self._parts.values())]
        self.id = bundle_id(" ".join(ids).encode()) if self._parts else bundle_.id

    def copy_files(self, folder: Path) -> None:
        self.bundle.copy_files(folder)
        for name, part in self._parts.items():
            (folder / name).mkdir()
            part.copy_files(folder / name)

    def is_copied_at(self, folder: Path) -> bool:
        has_parts = all(part.is_copied_at(folder / name) for name, part in self._parts.items())
        return has_parts and self.bundle.is_copied_at(folder)
