.PHONY: docs

# Builds the manual into site/. A broken link or anchor fails the build.
docs: .venv/.dev
	$(BIN)/python -m zensical build --clean --strict
