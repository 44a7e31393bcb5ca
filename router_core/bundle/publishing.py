"""Put a draft into its folder, unless that would lose a bundle. Nothing else writes one."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from safetensors.numpy import load

from router_core.bundle.card_file import UNCHECKED_FILES
from router_core.bundle.draft import Draft
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import MANIFEST, NGRAMS, Manifest, read_manifest
from router_core.bundle.replacing import held_still, previous_folder, recover, replacing
from router_core.errors import InputError
from router_core.output_files import writing_to
from router_core.pooling.ngrams import Ngrams

logger = logging.getLogger(__name__)


def publish(draft: Draft, out: Path, *, compared: Bundle | None = None, force: bool = False) -> Bundle:
    """Without `force`, it replaces only an equal bundle, its source, or the one it was `compared` with.

    That is checked under the lock, so a bundle that another command has written meanwhile is safe.
    """
    check_destination(out)
    with writing_to(out), replacing(out) as folder:
        check_content(out)
        held, expected = held_bundle(out), compared or draft.source
        if held and expected and not force:
            # First, because the files that the draft copies from its source may be gone.
            _check_unchanged(held, expected)
        manifest = draft.write(folder, out)
        rare = has_rare_ngrams(Bundle(folder, manifest))
        if held and not (force or _is_equal(held.manifest, manifest)):
            check_replaceable(out, expected)
    if held and held.manifest != manifest:
        logger.info("The bundle that was at %s is kept at %s.", out, previous_folder(out))
    if rare:
        logger.warning(
            "This router is from an earlier release, and training text can be read out of it. Before you "
            "share the bundle, clean it with `funnel-router train FILE --from %s --out %s`.",
            out,
            out,
        )
    return Bundle(out.absolute(), manifest)


def held_bundle(out: Path) -> Bundle | None:
    """The bundle at `out`, whose files may be damaged. None if the folder is new or empty."""
    return Bundle(out.absolute(), read_manifest(out)) if (out / MANIFEST).exists() else None


def check_replaceable(out: Path, expected: Bundle | None) -> None:
    """`out` must hold no bundle, or a copy of the `expected` one."""
    held = held_bundle(out)
    if held and not (expected and held.fingerprint == expected.fingerprint):
        raise InputError(
            f"{str(out)!r} holds another bundle, which the new one is not derived from and was not compared "
            "with. Choose another --out, or add --force to replace it."
        )


def check_destination(out: Path) -> None:
    """A bundle goes into a new or empty folder, or into a bundle's folder that holds nothing else."""
    place = out.resolve()
    if os.path.ismount(place) or Path.cwd().is_relative_to(place):
        raise InputError(
            f"{str(out)!r} is the working folder, a folder above it or a mount point, so a bundle cannot "
            "replace it. Name a folder inside it with --out."
        )
    above = next(parent for parent in place.parents if os.path.exists(parent))  # noqa: PTH110 (never raises)
    if not (above.is_dir() and os.access(above, os.W_OK | os.X_OK)):
        raise InputError(f"{str(above)!r} is not a folder that can be written to. Choose another --out.")
    recover(out)
    with writing_to(out), held_still(out):
        check_content(out)


def check_content(out: Path) -> None:
    """A swap moves `out` and deletes the previous bundle, so neither may hold a file of the user's."""
    for folder, remedy in ((out, "Choose a new folder for --out"), (previous_folder(out), "Move it away")):
        if not folder.exists():
            continue
        own = set()
        with suppress(InputError):
            own = {MANIFEST, *UNCHECKED_FILES, *read_manifest(folder).file_names()}
        found = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()}
        if found - own or not folder.is_dir():
            first = min(found - own, default="it is a file")
            raise InputError(f"{str(folder)!r} holds more than a bundle ({first}). {remedy}.")


def read_ngrams(bundle: Bundle) -> Ngrams | None:
    return Ngrams(**load(bundle.read(NGRAMS))) if NGRAMS in bundle.manifest.files else None


def has_rare_ngrams(bundle: Bundle) -> bool:
    """Whether training text can be read out of its router."""
    ngrams = read_ngrams(bundle)
    return ngrams is not None and bool(ngrams.rare.any())


def _check_unchanged(held: Bundle, expected: Bundle) -> None:
    if held.folder.resolve() == expected.folder.resolve() and held.fingerprint != expected.fingerprint:
        raise InputError(
            f"Another command changed the bundle at {held.folder} while this one ran, so it is kept. "
            "Run this command again. Finished work is kept in the workspace."
        )


def _is_equal(one: Manifest, other: Manifest) -> bool:
    return one.model_dump(exclude={"format_version"}) == other.model_dump(exclude={"format_version"})
