"""Telling a file's type from its bytes, since a provider refuses every request that holds a mislabelled one."""

import re

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "application/pdf": rb"(\xef\xbb\xbf)?\s*%PDF-",
}


def media_type_of(data: bytes) -> str | None:
    """The type of an image or a PDF that models can read, or None."""
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, data, re.DOTALL)), None)
