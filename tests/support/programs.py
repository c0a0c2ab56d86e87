"""Programs that some tests need and a machine may lack."""

import os
import shutil

import pytest


def require(program, *folders):
    """The program's path, from PATH or these folders. Without it the test is skipped, or fails where CI is set."""
    if path := shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), *map(str, folders)])):
        return path
    pytest.skip(f"{program} is not installed")
