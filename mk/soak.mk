KILLS ?= 1000
FUZZ_SECONDS ?= 180
FUZZ_TARGETS ?= reader scanner history

.PHONY: soak fuzz

soak: .venv/.dev
	$(BIN)/python -m tests.soak --kills $(KILLS)
	$(BIN)/python -m tests.soak.orders --kills $(KILLS)

fuzz: .venv/.atheris
	for target in $(FUZZ_TARGETS); do $(BIN)/python -m tests.fuzz $$target --seconds $(FUZZ_SECONDS) || exit 1; done

.venv/.atheris: .venv/.dev
	$(INSTALL) atheris
	touch $@
