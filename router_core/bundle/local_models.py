"""A bundle names a model from a local folder as `local:ID/NAME`, and never by its path.

The path stays on the machine that wrote the bundle, as a symbolic link named ID in the user's data folder.
"""

import logging
import os
import re
import secrets
from pathlib import Path

from router_core.bundle.manifest import PinnedModel
from router_core.errors import InputError

logger = logging.getLogger(__name__)

_LOCAL = re.compile(r"local:(?P<id>[0-9a-f]{8})/(?P<name>.*)")


def is_local(pinned: PinnedModel) -> bool:
    """A folder's revision is a hash of its files, so even a path that looks like a Hub id is recognised."""
    return pinned.revision.startswith("sha256:")


def without_path(pinned: PinnedModel) -> PinnedModel:
    if not is_local(pinned) or _LOCAL.fullmatch(pinned.model):
        return pinned
    folder, link = Path(pinned.model).absolute(), _links() / secrets.token_hex(4)
    try:
        link.parent.mkdir(parents=True, exist_ok=True)
        if known := [found for found in link.parent.iterdir() if _target(found) == folder]:
            link = min(known)
        else:
            link.symlink_to(folder)
    except OSError as error:
        logger.warning("Cannot note where %s is, so the bundle will need --model: %s", folder, error)
    return pinned.model_copy(update={"model": f"local:{link.name}/{folder.name}"})


def model_location(model: str, is_base: bool = True) -> str:
    """The folder of a model that a bundle calls `local:`. Any other name is returned as it is."""
    if not (local := _LOCAL.fullmatch(model)):
        return model
    if (link := _links() / local["id"]).is_dir():
        return str(_target(link))
    flag = "Name a copy with --model FOLDER (in Python, `model=`), or link" if is_base else "Link"
    raise InputError(
        f"The bundle's {'base model' if is_base else 'encoder'} was a local folder named {local['name']!r}, "
        f"and this machine does not know where it is. {flag} one for all commands: "
        f"mkdir -p {link.parent} && ln -sfn /PATH/TO/FOLDER {link}"
    )


def _links() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "funnel-router/models")


def _target(link: Path) -> Path:
    return link.parent / link.readlink() if link.is_symlink() else link
