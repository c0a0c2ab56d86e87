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
