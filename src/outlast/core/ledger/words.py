"""The words by which an effect is found. The ledger keeps only their checksums, so it holds no text."""

import re
import zlib
from collections.abc import Iterable
from typing import Any

from outlast.core.tokens import mask

_UNSPACED = "\u0e00-\u0eff\u2e80-\ud7ff\uf900-\ufaff"
"""Scripts that need not put spaces between words, so each character is one."""
_WORD = re.compile(rf"\d+|[^\W\d_{_UNSPACED}]+|[^\W_]")


def words_in(data: Any) -> list[str]:
    """The runs of letters and the runs of digits in JSON data, keys included, in one letter case."""
    texts, left = [], [data]
    while left:
        if isinstance(item := left.pop(), dict):
            left += [part for key, value in reversed(item.items()) for part in (value, key)]
        elif isinstance(item, list | tuple):
            left += reversed(item)
        elif item is not None:
            texts.append(str(item))
    return _WORD.findall(mask(" ".join(texts)).casefold())


def checksums(words: Iterable[str]) -> str:
    """With spaces between them."""
    return " ".join([f"{zlib.crc32(word.encode(errors='replace')):x}" for word in dict.fromkeys(words)])


def signed_by(name: str) -> str:
    """Stands for a whole name, and equals no word."""
    return f"by {name}"
