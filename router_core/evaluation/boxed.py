r"""Find the answer that a reply puts in \boxed{}."""

import re

_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\s*\{([^{}]*)\}")


def last_boxed(text: str) -> str | None:
    """The content of the last box, without font commands. None if there is none, or it never closes."""
    _, opened, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer("[{}]", rest if opened else ""):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return _COMMAND.sub(r"\1", rest[: brace.start()]).strip()
    return None
