# Smoke tests at both ends of what pyproject.toml allows. Each makes a new environment, and runs a part of the suite.
SMOKE := .venv-smoke
UV := $(SMOKE)/uv/bin/uv
SMOKE_TESTS := $(addprefix tests/,cli/test_cli.py manual/test_examples.py server/test_server.py journal/test_postgres.py)
SMOKE_EXTRAS_TESTS := $(wildcard $(addprefix tests/*/test_,promises.py tracing.py google.py)) tests/toolsets/mcp
FEW_EXTRAS := .[postgres,server]
EVERY_EXTRA := .[all,langchain,openai-agents,pydantic-ai]
SMOKE_TOOLS := hypothesis opentelemetry-sdk pytest pytest-asyncio pytest-timeout pytest-xdist

# $(call smoke,NAME,PYTHON,WHAT TO INSTALL,TESTS). The constraints stop the test tools from upgrading anything.
define smoke
	$(UV) venv --quiet --clear --python $(2) $(SMOKE)/$(1)
	$(UV) pip install --quiet --python $(SMOKE)/$(1) $(3)
	$(UV) pip freeze --quiet --python $(SMOKE)/$(1) --exclude-editable > $(SMOKE)/$(1)/versions.txt
	$(UV) pip install --quiet --python $(SMOKE)/$(1) --constraints $(SMOKE)/$(1)/versions.txt $(SMOKE_TOOLS)
	$(SMOKE)/$(1)/bin/pytest -q -n 2 -m "not slow" $(4)
endef

.PHONY: smoke-lowest smoke-newest

# Twice, because the other extras need later versions of Pydantic and FastAPI than Outlast itself does.
smoke-lowest: $(UV)
	$(call smoke,lowest,$(PYTHON),--resolution lowest-direct -e '$(FEW_EXTRAS)',$(SMOKE_TESTS))
	$(call smoke,lowest-all,$(PYTHON),--resolution lowest-direct -e '$(EVERY_EXTRA)',$(SMOKE_EXTRAS_TESTS))

# Needs `micromamba`, which fetches the newest Python on conda-forge.
smoke-newest: $(UV)
	rm -rf $(SMOKE)/python
	micromamba create -q -y -p $(CURDIR)/$(SMOKE)/python -c conda-forge python
	$(SMOKE)/python/bin/python --version
	$(call smoke,newest,$(SMOKE)/python/bin/python,-e '$(EVERY_EXTRA)',$(SMOKE_TESTS) $(SMOKE_EXTRAS_TESTS))

$(UV):
	$(PYTHON) -m venv $(SMOKE)/uv
	$(SMOKE)/uv/bin/python -m pip install --quiet --disable-pip-version-check uv
