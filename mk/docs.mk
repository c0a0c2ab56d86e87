.PHONY: docs diagram

# Builds the manual into site/. A broken link or anchor fails the build.
docs: .venv/.dev
	$(BIN)/python -m zensical build --clean --strict

# Run this after changing TRANSITIONS in core/operations/phases.py.
diagram: .venv/.dev
	$(BIN)/python scripts/draw_operations.py
