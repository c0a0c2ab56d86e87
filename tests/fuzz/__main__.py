"""Fuzz one target with atheris. A failing input is saved, and `--replay FILE` runs it again."""

import argparse
import sys
import tempfile
from pathlib import Path

import atheris

parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
parser.add_argument("target", choices=["reader", "scanner", "history"])
parser.add_argument("--seconds", type=int, default=180)
parser.add_argument("--replay", type=Path)
options = parser.parse_args()

with atheris.instrument_imports(include=["outlast"]):
    from tests.fuzz import targets

# The fuzzer ends the process itself, so its folder is one that outlasts it and that git ignores.
home = Path(".fuzz_cache", options.target)
(corpus := home / "corpus").mkdir(parents=True, exist_ok=True)
target, seeds = getattr(targets, options.target)(Path(tempfile.mkdtemp(dir=home)))
if options.replay:
    sys.exit(target(options.replay.read_bytes()))
for number, seed in enumerate(seeds):
    (corpus / f"seed-{number}").write_bytes(seed)
flags = [f"-max_total_time={options.seconds}", "-timeout=60", "-print_final_stats=1", f"-artifact_prefix={home}/"]
atheris.Setup([sys.argv[0], str(corpus), *flags], target)
atheris.Fuzz()
