.PHONY: fleet-demo fleet-chaos

# Both need the `postgres` and `temporal` programs: see docs/how-to/deployment.md.
fleet-demo: .venv/.dev
	$(BIN)/python -m tests.fleet.demo

fleet-chaos: .venv/.dev
	$(BIN)/python -m tests.fleet.chaos
