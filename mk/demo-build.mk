.PHONY: demo-build

demo-build: .venv/.base
	$(BIN)/outlast demo build
