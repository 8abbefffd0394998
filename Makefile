# `make demo` and `make test` set up .venv themselves. The gpu-* targets install nothing and need no
# network: they use $(PYTHON) and its packages, and the nvcc on the PATH.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell $(PYTHON) -c "import os; print(min(os.cpu_count(), 12))")
SIMULATED := $(VENV)/bin/python -m tests.simulator
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard csrc/*/*)

GPU_STAGES := gpu-headline gpu-kernel-tests gpu-peers gpu-tests gpu-sanitize gpu-bench \
	gpu-bench-models gpu-bench-recipes gpu-bench-seq2seq gpu-bench-encoders gpu-sweep gpu-build

.PHONY: demo test lint compile-check bench report rehearse gpu-check $(GPU_STAGES)

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/core: $(BUILD_INPUTS) | $(VENV)/bin/pip
	$(VENV)/bin/pip install --no-compile -c constraints.txt -e .
	@touch $@

$(VENV)/dev: $(BUILD_INPUTS) | $(VENV)/bin/pip
	$(VENV)/bin/pip install --no-compile -c constraints.txt -e ".[dev]"
	@touch $@ $(VENV)/core

demo: $(VENV)/core
	$(VENV)/bin/python -m fastformer

test: $(VENV)/dev
	$(VENV)/bin/python -m tests.harness.suite -n $(JOBS) --dist loadgroup $(ARGS)

lint: $(VENV)/dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

compile-check: $(VENV)/dev
	$(VENV)/bin/python -m tests.harness.machine_code $(ARGS)

# ARGS may choose benchmarks of one kind alone, which leaves the other pass with none.
UNLESS_EMPTY := || [ $$? = 5 ]

define benchmarks
	$(VENV)/bin/python -m pytest benchmarks -m "not simulator" $(1) $(UNLESS_EMPTY)
	if $(SIMULATED) --available; then \
		$(SIMULATED) -m pytest benchmarks -m simulator $(1) $(UNLESS_EMPTY); fi
endef

bench: $(VENV)/dev
	$(call benchmarks,$(ARGS))

report: $(VENV)/dev
	$(VENV)/bin/python -m benchmarks.report

# benchmarks/gpu_check/stages.py says what each stage runs, and for how long.
RESULTS ?= $(if $(REHEARSE),build/rehearsal,benchmarks/results)
TABLES ?= $(if $(REHEARSE),build/rehearsal/tables,fastformer/kernels/tables)
LOGS ?= build/gpu-check
ARCHIVES ?= $(LOGS)

gpu-check $(GPU_STAGES):
	$(PYTHON) -m benchmarks.gpu_check $@ --archives="$(ARCHIVES)" --logs="$(LOGS)" \
		--results="$(RESULTS)" --tables="$(TABLES)" --jobs=$(JOBS) \
		$(if $(MINUTES),--minutes=$(MINUTES)) $(if $(REHEARSE),--rehearse) \
		$(if $(TUNING),--tuning='$(subst ','\'',$(TUNING))')

# Every stage at tiny sizes on the simulator, so that a typo never costs a GPU run.
rehearse: $(VENV)/dev
	rm -rf build/rehearsal
	$(MAKE) gpu-check REHEARSE=1 PYTHON="$(SIMULATED)" JOBS=$(JOBS) LOGS=build/rehearsal/logs \
		RESULTS=build/rehearsal TABLES=build/rehearsal/tables
	$(call benchmarks,-q --rehearse --results=build/rehearsal -k 'not test_sst2 and not test_t5')
	$(VENV)/bin/python -m benchmarks.report --results build/rehearsal --docs build/rehearsal
