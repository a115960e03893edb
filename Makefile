# Every target builds the environment it needs under .venvs/. Pass pytest arguments with ARGS="tests/rows -x".
# The newest JAX that has a compiler plugin, and the ends of the range that pyproject.toml allows.
MAIN := .venvs/jax-0.12.1
OLDEST := .venvs/jax-0.11.2
NEWEST := .venvs/no-compiler-0.12.2
UV := .venvs/uv/bin/uv
INSTALL := $(UV) pip install --quiet --compile-bytecode

# `make test PLATFORM=cpu` leaves a GPU out.
PLATFORM := $(if $(shell command -v nvidia-smi),cuda,cpu)
ifeq ($(PLATFORM),cuda)
CUDA := "jax[cuda13]"
# The workers share the GPU.
export XLA_PYTHON_CLIENT_PREALLOCATE := false
else
export JAX_PLATFORMS := cpu
endif

PYTEST := -m pytest --quiet -ra --tb=short --durations=5 --numprocesses=auto --maxprocesses=4 --dist=worksteal
ON_CPU := JAX_PLATFORMS=cpu
# The tests' arrays are small, so LLVM's optimizer costs more than it saves. The main JAX keeps it.
UNOPTIMIZED := XLA_FLAGS=--xla_backend_optimization_level=0

.PHONY: demo test test-rest test-extras test-oldest test-newest quick lint docs clean

demo: .venvs/demo/ready-$(PLATFORM)
	.venvs/demo/bin/python -m tilemax

# tests/helpers/shares.py says which run takes which cases. Exit status 5 means that ARGS left none for the GPU.
test: $(MAIN)/ready-$(PLATFORM) lint
ifeq ($(PLATFORM),cuda)
	$(MAIN)/bin/python $(PYTEST) $(ARGS) || [ $$? = 5 ]
endif
	$(ON_CPU) $(MAIN)/bin/python $(PYTEST) --share=main $(ARGS)

test-rest: test-extras test-oldest test-newest

test-extras: $(MAIN)/ready-$(PLATFORM)
	$(ON_CPU) $(MAIN)/bin/python $(PYTEST) --share=extras $(ARGS)

test-oldest: $(OLDEST)/ready-$(PLATFORM)
	$(ON_CPU) $(UNOPTIMIZED) $(OLDEST)/bin/python $(PYTEST) --share=oldest --unfused $(ARGS)

test-newest: $(NEWEST)/ready
	$(ON_CPU) $(UNOPTIMIZED) $(NEWEST)/bin/python $(PYTEST) --share=newest --ignore=tests/layers --ignore=tests/examples $(ARGS)

quick: $(MAIN)/ready-$(PLATFORM)
	$(ON_CPU) $(MAIN)/bin/python $(PYTEST) --share=main -m "not slow and not compiles and not model" $(ARGS)

lint: $(MAIN)/ready-$(PLATFORM)
	$(MAIN)/bin/ruff check .
	$(MAIN)/bin/ruff format --check .
	$(MAIN)/bin/mypy

# The API page and the gallery's images.
docs: $(MAIN)/ready-$(PLATFORM)
	$(ON_CPU) $(MAIN)/bin/python -m docs.generate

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

.venvs/no-compiler-%/ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --clear $(@D)
	$(INSTALL) --python $(@D) --editable ".[test]" jax==$* jaxlib==$*
	@touch $@
