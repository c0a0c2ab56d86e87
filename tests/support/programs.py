"""Programs that some tests need and a machine may lack."""

import os
import shutil

import pytest


def require(program, *folders):
    """The program's path, from PATH or these folders. Without it the test is skipped, or fails where CI is set."""
    if path := shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), *map(str, folders)])):
        return path
    if os.environ.get("CI"):
        pytest.fail(f"{program} is not installed, and CI must not skip its tests", pytrace=False)
    pytest.skip(f"{program} is not installed")
