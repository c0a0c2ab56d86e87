"""What every search box means: all of its words, in any order and any letter case."""

from bisect import bisect_left

PREVIEW_CHARACTERS = 2000
"""How much of a long text is shown at first."""
_AROUND_A_HIT = 200


def finds(search: str, *texts: str) -> bool:
    whole = " ".join(texts).casefold()
    return all(word in whole for word in search.casefold().split())


def preview(text: str, search: str) -> str:
    """The start of a long text, and then the place of each word that comes only later."""
    if len(text) <= PREVIEW_CHARACTERS:
        return text
    parts = [text[:PREVIEW_CHARACTERS]]
    for word in search.casefold().split():
        if not finds(word, *parts) and (at := text.casefold().find(word)) >= 0:
            # Folding makes some letters longer, so a place in the folded text is not the same place in the text.
            start = bisect_left(range(len(text)), at, key=lambda end: len(text[:end].casefold()))
            parts.append(text[max(start - _AROUND_A_HIT, 0) : start + len(word) + _AROUND_A_HIT])
    return "…\n…".join(parts) + "…"
