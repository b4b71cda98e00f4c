"""Installing, replacing and removing the service. A failure leaves the earlier one serving."""

import contextlib
import dataclasses
import fcntl
import logging
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from edgespec.backends.check import CHECK_CONTEXT
from edgespec.backends.mapped_table import without_table
from edgespec.backends.select import GPU_BACKENDS, choose_builder, require_tunable
from edgespec.bundle.head_bundle import HeadBundle
from edgespec.bundle.manifest import MANIFEST_FILE
from edgespec.bundle.own_head import NO_HEAD, head_within
from edgespec.bundle.reader import Bundle, bundle_id
from edgespec.drafters.select import readers_of
from edgespec.errors import OptionError, SetupError, TooLittleMemoryError, import_extra
from edgespec.load_options import LoadOptions
from edgespec.model import Model
from edgespec.opening import resolve_context
from edgespec.server.settings import PATH_KEYS, Settings, read_settings, read_toml
from edgespec.server.startup import load_checked
from edgespec.service.health_check import HealthCheck
from edgespec.service.layout import UNIT_NAME, Installed, Layout, template
from edgespec.service.release import Release, embeddings_within, head_to_serve, warm_prompts_within
from edgespec.service.systemctl import Systemd
from edgespec.service.unit import HIDDEN, as_drop_in, unit_text, with_next_config, with_usual_config
from edgespec.storage.atomic import replacing_file, replacing_folder
from edgespec.storage.paths import user_path
from edgespec.storage.text import read_text
from edgespec.tuner.run import Progress, tune_bundle, tuning_path

logger = logging.getLogger(__name__)

_OWN_FOLDER = re.compile(r"[0-9a-f]{20}|\.[0-9a-f]{20}\.(partial|earlier)|\.checking-\w+")
_REMEDY = "remove what is not needed from it"


class Installer:
    """Without `systemd`, the root is an image, and only files below it are written."""

    def __init__(self, layout: Layout, systemd: Systemd | None) -> None:
        self._layout, self._systemd = layout, systemd

    def install(
        self,
        source: Path,
        config: Path | None = None,
        python: str | None = None,
        tuning_progress: Progress | None = None,
        draft_head: Path | None = None,
        embedding_bundle: Path | None = None,
        check: HealthCheck | None = None,
        warm_prompts: Path | None = None,
    ) -> str:
        """Returns the model's name. With `tuning_progress`, it tunes first."""
        layout = self._layout
        if check and not self._systemd:
            raise OptionError("An image has no running service to check; leave the check out.")
        import_extra("edgespec.server.running", "serve", "The service")
        import_extra("llguidance", "serve", "The service")
        if layout.next_config.exists():
            with self._alone():
                self._end_interrupted_switch()
        config = config or (layout.config if layout.config.exists() else template("edgespec.toml"))
        draft_head = head_to_serve(source, draft_head, config)
        embedding_bundle = embedding_bundle or embeddings_within(source)
        settings, config_text = service_settings(config, draft_head), read_text(config).encode()
        warm_prompts = warm_prompts or warm_prompts_within(source)
        in_config = layout.named(settings.warm_prompts) if settings.warm_prompts else None
        warm_file = user_path(warm_prompts) if warm_prompts else in_config
        if tuning_progress:
            if not self._systemd:
                raise OptionError(
                    "An image cannot be tuned, since its GPU is not here; run `edgespec service "
                    "install --tune` on the board."
                )
            require_tunable(settings.backend)
        with self._alone():
            # Root never builds in a folder that the service can write to. This one becomes the
            # service's XDG_CACHE_HOME.
            scratch = Path(tempfile.mkdtemp(prefix=".checking-", dir=layout.caches))
            cache = scratch / "edgespec"
            release, before = (
                Release(source, draft_head, embedding_bundle, warm_prompts, cache),
                layout.installed(),
            )
            bundle = release.bundle
            previous = before.previous if before.bundle == release.id else before.bundle
            name = bundle.manifest.source.model
            resolve_context(settings.context, bundle.manifest)
            # An image keeps its own Python, which is not the one that runs here.
            python = python or (None if self._systemd else layout.installed_python())
            unit = unit_text(
                name,
                Installed(release.id, previous),
                python,
                has_head=bool(draft_head),
                has_embeddings=bool(embedding_bundle),
                has_warm_prompts=bool(warm_prompts),
            )
            copy = self._copy(release)
            head, embeddings = head_within(copy), embeddings_within(copy)
            if self._systemd:
                was_active = self._systemd.is_active()
                options = dataclasses.replace(
                    settings.load_options(),
                    cache=cache,
                    draft_head=head or settings.draft_head,
                    embedding_bundle=embeddings or settings.embedding_bundle,
                )
                backend = self._prepare(bundle, copy, options, tuning_progress, warm_file)
                could_gain = backend in GPU_BACKENDS and not tuning_path(bundle).exists()
                self._switch(unit, config_text, scratch, release.id, backend, was_active, check)
                if could_gain:
                    logger.info(
                        "It is not tuned for this GPU; `sudo %s -m edgespec service install %s "
                        "--tune` takes about two minutes.",
                        shlex.quote(sys.executable),
                        copy,
                    )
            else:
                # An image is for another machine, and builds there at its first boot.
                options = LoadOptions(
                    backend="cpu",
                    tree_size=1,
                    draft_head=head,
                    embedding_bundle=embeddings,
                    context=settings.context if warm_file else CHECK_CONTEXT,
                    cache=cache,
                )
                with load_checked(copy, options) as model:
                    _check_warm_prompts(model, warm_file)
                self._write_next_config(config_text)
                # A system that has booted before makes users and groups only if this is missing.
                layout.updated_stamp.unlink(missing_ok=True)
                self._adopt(unit)
        return name

    def roll_back(self, python: str | None = None) -> str:
        previous = self._layout.installed().previous
        if previous is None:
            raise SetupError("No earlier bundle is kept; install the one that you want.")
        source, config = self._layout.bundles / previous, self._layout.config
        table = read_toml(config) if config.exists() else {}
        if table.get("drafter") in readers_of("draft_head") and not (
            head_within(source) or "draft_head" in table
        ):
            raise SetupError(
                f"The earlier bundle has no draft head for the drafter {table['drafter']}; remove "
                f"that line from {config}, and roll back again."
            )
        return self.install(source, python=python)

    def uninstall(self, *, purge: bool) -> None:
        layout = self._layout
        purged = [layout.config.parent, layout.records, *layout.drop_ins] if purge else []
        if not any(path.exists() for path in (layout.unit, layout.bundles, *purged)):
            raise SetupError(
                f"No service is installed in {layout.root}; there is nothing to remove."
            )
        with self._alone():
            if self._systemd and layout.unit.exists():
                self._systemd.stop()
            self._settle()
            for path in (layout.enabled, layout.unit, layout.sysusers, layout.tmpfiles):
                path.unlink(missing_ok=True)
            for folder in purged:
                shutil.rmtree(folder, ignore_errors=True)
            if self._systemd:
                self._systemd.reload()
        if purge:
            # What is still in them is the user's own, or a kit's program.
            for folder in (layout.caches, layout.tunings, layout.bundles, layout.bundles.parent):
                with contextlib.suppress(OSError):
                    folder.rmdir()

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Afterwards, our folders that the unit does not name are removed, old or unfinished."""
        layout, umask = self._layout, os.umask(0o022)
        try:
            layout.bundles.mkdir(parents=True, exist_ok=True)
            layout.caches.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(layout.bundles, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                yield
            finally:
                kept = layout.installed()
                _remove_others(layout.bundles, kept.bundle, kept.previous)
                _remove_others(layout.tunings, kept.bundle, kept.previous)
                _remove_others(layout.caches, kept.bundle)
                os.close(descriptor)
        finally:
            os.umask(umask)

    def _copy(self, release: Release) -> Path:
        target = self._layout.bundles / release.id
        if not release.is_copied_at(target):
            logger.info("Copying the bundle to %s.", target)
            with replacing_folder(target, _REMEDY) as staging:
                release.copy_files(staging)
        return target

    def _prepare(
        self,
        bundle: Bundle,
        copy: Path,
        options: LoadOptions,
        progress: Progress | None,
        warm_file: Path | None,
    ) -> str:
        """Tunes, builds and checks in the scratch cache. Returns the backend that passed.

        A tuning holds kernels, so root keeps a copy, and never loads the one that the service has.
        """
        tuning, context = tuning_path(bundle), resolve_context(options.context, bundle.manifest)
        kept = self._layout.tunings / copy.name / tuning.name
        # A tuning serves the same bundle with another draft head too.
        for other in (kept, *self._layout.tunings.glob(f"*/{tuning.name}")):
            manifest = self._layout.bundles / other.parent.name / MANIFEST_FILE
            if (
                other.exists()
                and manifest.exists()
                and bundle_id(manifest.read_bytes()) == bundle.id
            ):
                _write_file(tuning, other.read_bytes())
                _write_file(kept, other.read_bytes())
                break

        def attempt() -> str:
            builder = choose_builder(options.backend, threads=1)
            # Or `auto` would fall back here, and leave the engine to the service's first start.
            if builder.fallback and self._systemd and self._systemd.is_active():
                builder.require_memory(*without_table(bundle.read_graph(), bundle.weights), context)
            if progress:
                tune_bundle(bundle, context, progress)
            with load_checked(copy, options) as model:
                _check_warm_prompts(model, warm_file)
                return model.backend

        backend = self._beside_service(attempt)
        if progress:
            _write_file(kept, tuning.read_bytes())
        return backend

    def _beside_service(self, attempt: Callable[[], str]) -> str:
        """The service stops only if the two do not fit the memory together."""
        systemd = self._systemd
        assert systemd is not None
        try:
            return attempt()
        except TooLittleMemoryError:
            if not systemd.is_active():
                raise
        logger.info("Stopping the service, to make room for the check.")
        systemd.stop()
        try:
            return attempt()
        except BaseException:
            systemd.restart()
            raise

    def _switch(
        self,
        unit: str,
        config: bytes,
        cache: Path,
        bundle: str,
        backend: str,
        was_active: bool,
        check: HealthCheck | None,
    ) -> None:
        """The new service must first start from a drop-in under /run, which a power cut removes."""
        layout, systemd = self._layout, self._systemd
        assert systemd is not None
        # systemd hands the folder to the service's user.
        shutil.rmtree(layout.caches / bundle, ignore_errors=True)
        cache.rename(layout.caches / bundle)
        is_first, trial = not layout.unit.exists(), with_next_config(unit)
        try:
            self._write_next_config(config)
            if is_first:
                _write_file(layout.unit, trial.encode())
            else:
                _write_file(layout.trial, as_drop_in(trial).encode())
            logger.info("Starting the service.")
            systemd.restart()
            _refuse_fallback(backend, systemd.backend())
            if check:
                check.run(layout.next_config)
            self._adopt(unit)
        except BaseException:
            with contextlib.suppress(SetupError):
                systemd.stop()
            if is_first:
                layout.enabled.unlink(missing_ok=True)
                layout.unit.unlink(missing_ok=True)
            else:
                logger.warning("The new service failed, so the earlier one is put back.")
            self._settle()
            if was_active:
                with contextlib.suppress(SetupError):
                    systemd.restart()
            raise

    def _end_interrupted_switch(self) -> None:
        """A killed installer can leave the trial running, from a bundle that is about to go."""
        was_on_trial = self._layout.trial.exists()
        self._settle()
        if was_on_trial and self._systemd:
            with contextlib.suppress(SetupError):
                self._systemd.restart()

    def _write_next_config(self, config: bytes) -> None:
        layout = self._layout
        _write_file(layout.sysusers, template("sysusers.conf").read_bytes())
        _write_file(layout.tmpfiles, template("tmpfiles.conf").read_bytes())
        _write_file(layout.next_config, config, mode=0o640)
        if self._systemd:
            self._systemd.create_user(layout)

    def _adopt(self, unit: str) -> None:
        """Replacing the unit switches the bundle and the configuration in one step."""
        layout = self._layout
        os.sync()
        _write_file(layout.unit, with_next_config(unit).encode())
        if not layout.enabled.is_symlink():
            layout.enabled.parent.mkdir(exist_ok=True)
            layout.enabled.symlink_to(f"../{UNIT_NAME}")
        self._settle()

    def _settle(self) -> None:
        """Completes a switch that the unit has made, and clears away one that it has not."""
        layout = self._layout
        unit = layout.unit.read_text() if layout.unit.exists() else ""
        if (settled := with_usual_config(unit)) != unit:
            os.sync()
            config = layout.next_config.read_bytes()
            if not layout.config.exists() or layout.config.read_bytes() != config:
                _write_file(layout.config, config, mode=0o640)
            if self._systemd:
                self._systemd.create_user(layout)
            os.sync()
            _write_file(layout.unit, settled.encode())
            os.sync()
        layout.trial.unlink(missing_ok=True)
        if self._systemd:
            # First, since systemd would restart a crashed service with the file below.
            self._systemd.reload()
        layout.next_config.unlink(missing_ok=True)


def service_settings(config: Path, draft_head: Path | None = None) -> Settings:
    """The file is copied, so its paths must not depend on where it lies."""
    settings = read_settings(config, {}, {"draft_head": draft_head and str(draft_head)})
    for key, value in read_toml(config).items():
        is_usable = str(value).startswith("/") and not any(
            map(Path(str(value)).is_relative_to, HIDDEN)
        )
        is_off = (key, value) == ("draft_head", NO_HEAD)
        if key in PATH_KEYS and key != "bundle" and not is_usable and not is_off:
            raise OptionError(
                f"{config}: {key} is {value!r}; give the service an absolute path, outside "
                f"{', '.join(HIDDEN)}."
            )
    if draft_head:
        method = HeadBundle(user_path(draft_head), reads_weights=False).manifest.design.method
        settings.load_options().check_head_method(method)
    return settings


def _check_warm_prompts(model: Model, path: Path | None) -> None:
    """A mistake in them would end the service's start, with a status that is not restarted."""
    if path:
        # Late, since it needs the server's packages, and a kit is made without them.
        from edgespec.server.warm_prompts import check_warm_prompts

        check_warm_prompts(model, path)


def _refuse_fallback(checked: str, serving: str | None) -> None:
    """Root can open a GPU or a library that the service's user, in its sandbox, cannot."""
    best_first = (*GPU_BACKENDS, "cpu")
    if checked in best_first and serving in best_first[best_first.index(checked) + 1 :]:
        raise SetupError(
            f"The bundle runs on {checked} for root, but only on {serving} in the service's "
            f'sandbox; see `journalctl -u edgespec`, or set backend = "{serving}".'
        )


def _write_file(path: Path, data: bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing_file(path, _REMEDY) as file:
        os.fchmod(file.fileno(), mode)
        file.write(data)


def _remove_others(folder: Path, *names: str | None) -> None:
    for path in folder.glob("*"):
        if path.name not in names and _OWN_FOLDER.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)
