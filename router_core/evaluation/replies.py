"""Find the part of a reply that is its answer."""

import re

_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\s*\{([^{}]*)\}")
_FENCED = re.compile(
    r"(```|~~~)[`~]*+(?:[\w+-]*+[ \t\r]*+\n|(?i:json|sql)\b)?(.*?)"
    r"(?:\1[`~]{0,9}+(?=[ \t\r]*+(?:\n|\Z))|\Z)",
    re.DOTALL,
)
_FENCE = re.compile(r"(?:^|(?<=:))[ \t]{0,8}+(?=```|~~~)", re.MULTILINE)
NEXT_QUESTION = re.compile(
    r"\n[ \t#*\[]{0,8}+(?:question|q|problem|exercise|user|human|instruction|frage|aufgabe|pregunta|pergunta"
    r"|domanda|вопрос|задача|câu hỏi|问题|問題|题目|質問|질문|문제) ?\d{0,3}\*{0,2} ?[:：\]]",
    re.IGNORECASE,
)


def last_boxed(text: str) -> str | None:
    """The content of the last box, without font commands. None if there is none, or it never closes."""
    _, opened, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer("[{}]", rest if opened else ""):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return _COMMAND.sub(r"\1", rest[: brace.start()]).strip()
    return None


def unfenced(gold: str) -> str:
    """The content of a text that is one Markdown code block. Prose around a block stays as it is."""
    block = _FENCED.match(gold := gold.strip())
    return block[2].strip() if block and block.end() == len(gold) else gold


def before_next_question(reply: str) -> str:
    """A model that does not stop makes up another question, and answers that too."""
    return NEXT_QUESTION.split(reply.strip(), maxsplit=1)[0].strip()


def code_of(reply: str) -> str:
    """The content of a reply's first code block, or else the reply."""
    fence = _FENCE.search(reply := before_next_question(reply))
    block = _FENCED.match(reply, fence.end()) if fence else None
    return block[2].strip() if block else reply


def nesting(text: str) -> int:
    """The most brackets that are open at once."""
    depth = deepest = 0
    for bracket in re.findall(r"[()\[\]{}]", text):
        depth = max(0, depth + (1 if bracket in "([{" else -1))
        deepest = max(deepest, depth)
    return deepest
