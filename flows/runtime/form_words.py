"""Our messages name flags. Someone who started the run in the Prefect UI has only the form's fields."""

import re

from prefect.runtime import deployment

_FIELDS = {
    "--from": "from_bundle",
    "--scorer": "config.scorer",
    **{f"--{name}": name for name in ("force", "out", "workspace", "examples", "until", "time")},
}
_PHRASES = {"the same command": "the same deployment", "with this at its end:": "with"}
_PARTS = re.compile(
    r"(?P<command>`funnel-router [^`]*`|(?<=: )funnel-router .*)"
    r"|`?--set (?P<key>[\w.]+)=(?P<value>[\w.+-]*\w)`?"
    rf"|(?<!\S)(?P<flag>{'|'.join(_FIELDS)})(?![\w-])|(?P<phrase>{'|'.join(_PHRASES)})"
)


def for_its_reader(message: str) -> str:
    """In a deployment's run, with fields in place of flags. A whole command for a terminal stays."""

    def reworded(part: re.Match[str]) -> str:
        if part["key"]:
            return f"`config.{part['key']}: {part['value']}`"
        if part["flag"]:
            return f"`{_FIELDS[part['flag']]}`"
        return part["command"] or _PHRASES[part["phrase"]]

    return _PARTS.sub(reworded, message) if deployment.id else message
