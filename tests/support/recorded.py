"""Recorded provider traffic, which is no part of the project.

`OUTLAST_RECORDED` names its folder, and `FOLDER` gives the default. Without the folder, the tests that read it skip.
In CI they fail, as every skip does there.
"""

import functools
import gzip
import json
import os
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("OUTLAST_RECORDED") or Path(__file__).resolve().parents[3] / "shared" / "recorded")


@functools.cache
def records(name: str) -> list[dict]:
    """The exchanges of `anthropic`, `openai-chat`, `openai-responses` or `gemini`. Shared: do not change them."""
    if not FOLDER.is_dir():
        reason = f"there is no recorded provider traffic in {FOLDER}: set OUTLAST_RECORDED to its folder"
        pytest.skip(reason, allow_module_level=True)
    with gzip.open(FOLDER / f"{name}.jsonl.gz") as lines:
        return [json.loads(line) for line in lines]
