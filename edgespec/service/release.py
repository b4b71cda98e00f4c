"""What the service switches in one step: a bundle, with its draft head if it has one."""

from pathlib import Path

from edgespec.bundle.head_bundle import HeadBundle, target_record
from edgespec.bundle.reader import Bundle, bundle_id
from edgespec.opening import open_tokenizer
from edgespec.storage.paths import user_path

#: Where a kit and an installed copy have the head, inside the bundle's folder.
HEAD_FOLDER = "draft-head"


def head_within(folder: Path) -> Path | None:
    return folder / HEAD_FOLDER if (folder / HEAD_FOLDER).exists() else None


class Release:
    def __init__(self, bundle: Path, head: Path | None, cache: Path | None = None) -> None:
        self.bundle = bundle_ = Bundle(bundle, recheck=True, cache=cache)
        self.head = HeadBundle(user_path(head), recheck=True, cache=cache) if head else None
        if self.head:
            self.head.check_is_for(
                target_record(bundle_.manifest, open_tokenizer(bundle_).fingerprint)
            )
        self.id = bundle_id(f"{bundle_.id} {self.head.id}".encode()) if self.head else bundle_.id

    def copy_files(self, folder: Path) -> None:
        self.bundle.copy_files(folder)
        if self.head:
            (folder / HEAD_FOLDER).mkdir()
            self.head.copy_files(folder / HEAD_FOLDER)

    def is_copied_at(self, folder: Path) -> bool:
        has_head = not self.head or self.head.is_copied_at(folder / HEAD_FOLDER)
        return has_head and self.bundle.is_copied_at(folder)
