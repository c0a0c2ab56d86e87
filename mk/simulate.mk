SEEDS ?= 100000
FIRST_SEED ?= 0

.PHONY: simulate mutants

simulate: .venv/.dev
	$(BIN)/python -m tests.simulation --start $(FIRST_SEED) --count $(SEEDS)

mutants: .venv/.dev
	$(BIN)/python -m tests.simulation --mutants --count 300
