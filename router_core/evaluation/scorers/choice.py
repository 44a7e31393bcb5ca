"""Score a multiple-choice answer."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

from router_core.data.sample import LETTERS, Sample
from router_core.evaluation.replies import last_boxed

_ANSWER = "answer|antwort|lösung|réponse|respuesta|resposta|risposta|ответ|đáp án|答案|答え|正解|解答|정답|답"
_OPTION = "option|choice|letter|opción|opção|opzione|alternativa|вариант|选项|選項|選択肢"
_CHOOSE = (
    r"choose|pick|select|go with|say|(?<!n't )(?<!not )(?:think|believe)|it is|it's|it (?:must|should) be"
    "|wähle|choisis|elijo|chọn|(?<!不)[选選][择擇]?"
)
# The words that may stand between those and the letter. Any others would let in "not A".
_LINK = (
    r"(?:\b(?:is|would|should|must|will|be|here|to (?:this|the) question|therefore|clearly|probably|most"
    r"|likely|ist|lautet|est|serait|es|sería|é|è|la|a|correcta|correcte|correta|corretta|đúng|là|это)\b"
    rf"|{_OPTION}|应该?|應該?|就|[是为為は은는])"
)
_GAP = r"""[\s:*_`$"'“「【(\[{>=\u2013\u2014-]{0,12}+"""
_CLOSE = r"""[*_`$"'”」】)\]}]{0,6}+"""
_RIGHT = (
    r"(?:(?:is|ist|est|es|é|è) (?:(?:the|die|la|a) )?(?:correct|right|best|answer|richtig|bonne|corret)"
    r"|是?正[确確]|是对的|が正(?:解|しい)(?!では)|です(?!か)|[이가] 정답(?!이 아)|입니다)"
)
_WRONG = r"(?:\?|(?:is|ist|est|es) (?:wrong|incorrect|false|not\b|falsch|nicht|faux|fausse)|不|是?错)"
_OR_ANOTHER = (
    r"(?:/|(?i:or|oder|ou|o|或者?|还是) ?\(?[A-Z](?![A-Za-z])"
    r"|(?:and|und|et|y|和) ?\(?[A-Z](?![A-Za-z']| (?!are\b)[a-z]))"
)
_DENIAL = r"(?:\b(?:not|nicht|pas|no es)|n't|不是) ?(?:(?:the|an?) )?"

# "A patient" and "I think" are words. A small letter needs a mark or the line's end after it.
_LETTER = (
    r"([A-Z](?![A-Za-z0-9]|['-]\w)(?!(?<=[AI]) (?!is\b|because\b|since\b)[a-z])"
    r"""|[a-z](?=[*"')\]}<,。]|\.(?!\w)|[ \t]*+(?:\n|$)))"""
    rf"(?!{_CLOSE} ?(?:(?i:{_WRONG})|{_OR_ANOTHER}))"
)


def _after(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?i:(?:{words})(?:{_GAP}{_LINK}){{0,5}}){_GAP}(?<![A-Za-z]){_LETTER}")


_OPENING_LETTER = re.compile(
    rf"""{_GAP}([A-Za-z])(?!{_CLOSE} ?{_OR_ANOTHER})"""
    r"""(?:[*`$"”」】)\]:、。]|'(?!\w)|\.(?!\w\.)|(?<![AIa-z]),(?! ?[A-Z]\b)| [-\u2013(]|[ \t]*+(?:\n|$))"""
)
_FINAL = _after(rf"(?:final|actually,? the(?: correct)?|最终|最終) ?(?:{_ANSWER})")
_STATED = _after(_ANSWER)
# "Option A is tempting, but B is correct." chooses B, so these are tried in this order.
_ANNOUNCEMENTS = [
    re.compile(rf"(?<![A-Za-z0-9])([A-Z]){_CLOSE} ?(?i:{_RIGHT})"),
    _after(rf"(?:correct|right|best|正确|正確)的? ?(?:{_OPTION}|one)|{_CHOOSE}"),
    _after(_OPTION),
]


def choice_match(sample: Sample, answer: str) -> float:
    return float(chosen_option(answer, sample.choices) == sample.answer)


def chosen_option(answer: str, choices: Sequence[str]) -> str | None:
    """The option that an answer names by its letter, or by quoting that option and no other."""
    text = _plain(answer)
    by_letter = dict(zip(LETTERS, choices, strict=False))
    by_text = {_key(choice): choice for choice in choices}
    replies = {_plain(f"{letter}. {choice}"): choice for letter, choice in by_letter.items()}
    for whole in filter(None, (text, last_boxed(text))):
        # Before the letters: "E. coli" is not option E.
        if option := replies.get(whole) or by_letter.get(whole) or by_text.get(_key(whole)):
            return option
    for letter in _letters(_without_lettered_options(text, choices)):
        if letter.upper() in by_letter:
            return by_letter[letter.upper()]
    return _quoted(text, {_key(reply): choice for reply, choice in replies.items()}) or _quoted(text, by_text)


def _quoted(text: str, options: dict[str, str]) -> str | None:
    """The only option whose key the text has and does not deny."""
    # Longest first, so that "red wine" does not also quote "red".
    keys = "|".join(map(re.escape, sorted(filter(None, options), key=len, reverse=True)))
    found = re.findall(rf"({_DENIAL})??(?<![a-z0-9])(?<!\d\.)({keys})(?![a-z0-9]|\.\d)", text.casefold())
    quoted = {key for denial, key in found if not denial}
    return options.get(quoted.pop()) if len(quoted) == 1 else None


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip()


def _key(text: str) -> str:
    return _plain(text).casefold().rstrip(".。")


def _without_lettered_options(text: str, choices: Sequence[str]) -> str:
    """The C in "Vitamin C is correct" belongs to an option's text."""
    for choice in map(_plain, choices):
        if len(choice) > 2 and re.search(r"(?<![A-Za-z])[A-Z](?![A-Za-z])", choice):
            text = text.replace(choice, "…")
    return text


def _letters(text: str) -> Iterator[str]:
    """The letters that a text may be choosing, the surest first."""
    if boxed := _OPENING_LETTER.match(last_boxed(text) or ""):
        yield boxed[1]
    for pattern in (_FINAL, _STATED):
        yield from reversed(pattern.findall(text))
    if opening := _OPENING_LETTER.match(text):
        letters = {match[1] for match in map(_OPENING_LETTER.match, text.splitlines()) if match}
        if sum(letter.isupper() == opening[1].isupper() for letter in letters) < 2:  # or it lists the options
            yield opening[1]
    for pattern in _ANNOUNCEMENTS:
        yield from pattern.findall(text)
