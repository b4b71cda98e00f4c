"""What is installed, and how it is doing."""

from pathlib import Path

from edgespec.bundle.manifest import MANIFEST_FILE
from edgespec.bundle.own_head import head_within
from edgespec.service.layout import Layout
from edgespec.service.systemctl import Systemd, is_booted
from edgespec.storage.atomic import read_cached_json


def service_status(root: Path | None) -> dict[str, object]:
    layout = Layout(root or Path("/"))
    bundles = layout.installed()
    live = Systemd().properties() if bundles.bundle and root is None and is_booted() else {}

    def model(bundle: str | None) -> object:
        manifest = read_cached_json(layout.bundles / bundle / MANIFEST_FILE) if bundle else None
        try:
            return manifest["source"]["model"]  # type: ignore[index]
        except (LookupError, TypeError):
            return None

    return {
        "installed": bundles.bundle is not None,
        "enabled": layout.enabled.is_symlink(),
        "model": model(bundles.bundle),
        "bundle": bundles.bundle,
        "has_own_draft_head": bool(head_within(layout.bundles / bundles.bundle))
        if bundles.bundle
        else None,
        "previous_model": model(bundles.previous),
        "previous_bundle": bundles.previous,
        "state": live.get("ActiveState"),
        "status": live.get("StatusText") or None,
        "restarts": int(live["NRestarts"]) if live.get("NRestarts") else None,
    }
