# The rivals get an environment of their own, since their pins are not ours.
.venv-rivals/.ready: benchmarks/rivals/requirements.txt
ifeq ($(shell command -v uv),)
	test -x .venv-rivals/bin/python || $(BIN)/python -m venv .venv-rivals
	.venv-rivals/bin/python -m pip install --quiet --disable-pip-version-check -r $<
else
	test -x .venv-rivals/bin/python || uv venv --quiet --python $(BIN)/python .venv-rivals
	uv pip install --quiet --python .venv-rivals/bin/python -r $<
endif
	touch $@

.venv-rivals/.ready: | $(BIN)/python

.PHONY: bench bench-steps bench-outlast bench-page

# ARGS picks sections and runtimes: see `benchmarks/bench.py --help`.
bench: .venv/.dev .venv-rivals/.ready
	$(BIN)/python benchmarks/bench.py $(ARGS)

bench-outlast: .venv/.dev
	$(BIN)/python benchmarks/bench.py step http concurrent --only outlast --only floor

bench-steps: .venv/.dev .venv-rivals/.ready
	$(BIN)/python benchmarks/steps.py $(ARGS)

bench-page: .venv/.dev .venv-rivals/.ready
	$(BIN)/python benchmarks/report.py
