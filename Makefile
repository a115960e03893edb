# Every target builds the environment it needs under .venvs/. Pass pytest arguments with ARGS="tests/rows -x".
SHELL := bash
JAX_VERSIONS := 0.11.2 0.12.1
NEWEST := .venvs/jax-$(lastword $(JAX_VERSIONS))
SUITES := $(addprefix suite-,$(JAX_VERSIONS))
UV := .venvs/uv/bin/uv
INSTALL := $(UV) pip install --quiet --compile-bytecode

# `make test PLATFORM=cpu` leaves a GPU out.
PLATFORM := $(if $(shell command -v nvidia-smi),cuda,cpu)
ifeq ($(PLATFORM),cuda)
CUDA := "jax[cuda13]"
# The two suites share the GPU.
export XLA_PYTHON_CLIENT_PREALLOCATE := false
else
export JAX_PLATFORMS := cpu
endif

.PHONY: demo test quick lint clean $(SUITES)

demo: .venvs/demo/ready-$(PLATFORM)
	.venvs/demo/bin/python -m tilemax

test: $(JAX_VERSIONS:%=.venvs/jax-%/ready-$(PLATFORM)) lint
	@$(MAKE) --no-print-directory --keep-going --jobs=$(words $(SUITES)) $(SUITES)

quick: $(NEWEST)/ready-$(PLATFORM)
	$(NEWEST)/bin/python -m pytest --quiet -m "not slow and not compiles and not model" $(ARGS)

lint: $(NEWEST)/ready-$(PLATFORM)
	$(NEWEST)/bin/ruff check .
	$(NEWEST)/bin/ruff format --check .
	$(NEWEST)/bin/mypy

# To keep within 40 minutes on 2 cores, the two suites divide the longest tests between them.
suite-$(firstword $(JAX_VERSIONS)): SHARE := -m "not other_gpus"
suite-$(lastword $(JAX_VERSIONS)): SHARE := -m "not model" --ignore=tests/bench \
	--deselect=tests/attention/test_gallery.py::test_compiles_both_ways_for_hopper

# The suites run side by side, so each line says whose it is.
$(SUITES): suite-%: .venvs/jax-%/ready-$(PLATFORM)
	@set -o pipefail; \
	.venvs/jax-$*/bin/python -u -m pytest -ra --tb=short --durations=10 -o cache_dir=.pytest_cache/$* \
		$(SHARE) $(ARGS) 2>&1 \
		| while IFS= read -r line || [ -n "$$line" ]; do printf '[jax %s] %s\n' $* "$$line"; done

clean:
	rm -rf .venvs build dist *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(UV):
	python3 -m venv .venvs/uv
	.venvs/uv/bin/pip install --quiet uv

.venvs/demo/ready-$(PLATFORM): pyproject.toml | $(UV)
	$(UV) venv --quiet --clear $(@D)
	$(INSTALL) --python $(@D) --editable . $(CUDA)
	@touch $@

.venvs/jax-%/ready-$(PLATFORM): pyproject.toml | $(UV)
	$(UV) venv --quiet --clear $(@D)
	$(INSTALL) --python $(@D) --editable ".[dev]" $(CUDA) jax==$* jaxlib==$* "jax-cuda13-plugin==$*; sys_platform == 'linux'"
	@touch $@
