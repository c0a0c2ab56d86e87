.PHONY: demo-langgraph

demo-langgraph: .venv/.langchain
	$(BIN)/outlast demo langgraph

.venv/.langchain: pyproject.toml | $(BIN)/python
	$(INSTALL) -e '.[langchain]'
	touch $@
