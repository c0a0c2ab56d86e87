"""`outlast demo build`: a coding agent is killed in mid-build, and its build goes on."""

from pathlib import Path

from outlast.cli import exits
from outlast.cli.demo.stage import Stage
from outlast.cli.terminal import BOLD, GREEN, out
from outlast.errors import OutlastError

BUILD = """\
echo "build began" >> builds.txt
echo "compiling version $(cat VERSION)"
touch ready
until [ -e go ] || [ ! -e build.sh ]; do sleep 0.1; done
sleep 2
echo "42 tests passed"
echo "build ended" >> builds.txt
"""
"""It tells the demo when to kill, and then lasts until the demo is about to resume."""


def tell(folder: Path) -> None:
    stage = Stage(folder, "builder.py")
    stage.agent = agent = "builder:agent"
    (folder / "VERSION").write_text("1.4\n")
    (folder / "build.sh").write_text(BUILD)

    stage.scene("Ask for a build", "The agent edits a file. Its command then waits for a person's approval.")
    stage.run("outlast", "run", "Build version 1.5", "-A", agent, "-s", "release", expect=exits.BY_STATUS["waiting"])
    stage.run("outlast", "approve", "release", stage.question("release"))

    stage.scene("Kill it in mid-build", "The build has a supervisor of its own, so it goes on.")
    stage.kill("", "outlast", "resume", "release", "-A", agent)
    stage.cat("builds.txt")

    stage.scene("Resume", "The new process finds the build, waits for it, and gets its exit status and all its output.")
    (folder / "go").touch()
    stage.run("outlast", "resume", "release", "-A", agent)
    if stage.cat("builds.txt") != ["build began", "build ended"]:
        raise OutlastError("The list of builds is wrong. It should show that one build began and ended.")
    out.line("\n", ("✓ Checked: the build ran once, and to its end.", f"{BOLD};{GREEN}"))
