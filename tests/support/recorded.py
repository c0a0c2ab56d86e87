"""Recorded provider traffic. It lies beside the checkout, and is no part of the project."""

import functools
import gzip
import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "recorded"


@functools.cache
def records(name: str) -> list[dict]:
    """The exchanges of `anthropic`, `openai-chat`, `openai-responses` or `gemini`. Shared: do not change them."""
    if not FOLDER.is_dir():
        pytest.skip(f"there is no recorded provider traffic in {FOLDER}", allow_module_level=True)
    with gzip.open(FOLDER / f"{name}.jsonl.gz") as lines:
        return [json.loads(line) for line in lines]
