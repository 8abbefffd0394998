# `make demo` and `make test` set up .venv themselves. The gpu-* targets install nothing and need no
# network: they use $(PYTHON) and its packages, and the nvcc on the PATH.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell $(PYTHON) -c "import os; print(min(os.cpu_count(), 12))")
SIMULATED := $(VENV)/bin/python -m tests.simulator
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard csrc/*/*)

.PHONY: demo test lint compile-check bench report
.PHONY: gpu-check gpu-build gpu-tests gpu-sanitize gpu-bench gpu-bench-models gpu-bench-seq2seq
.PHONY: gpu-bench-encoders gpu-sweep rehearse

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

bench: $(VENV)/dev
	$(VENV)/bin/python -m pytest benchmarks -m "not simulator" $(ARGS) $(UNLESS_EMPTY)
	if $(SIMULATED) --available; then \
		$(SIMULATED) -m pytest benchmarks -m simulator $(ARGS) $(UNLESS_EMPTY); fi

report: $(VENV)/dev
	$(VENV)/bin/python -m benchmarks.report

# Each stage runs alone, saves as it goes, and is stopped before 8 minutes.
RESULTS ?= benchmarks/results
TABLES ?= fastformer/kernels/tables
TUNING ?= --seconds 420
LOGS ?= build/gpu-check
LIMIT := timeout --signal=INT --kill-after=10
PYTEST = $(PYTHON) -m pytest -q
MODELS := benchmarks/test_bert.py benchmarks/test_translation.py
KERNELS := benchmarks/test_attention.py benchmarks/test_rows.py benchmarks/test_layer.py
sanitizer = $(if $(REHEARSE),,compute-sanitizer --error-exitcode 1 --report-api-errors no $(1))
SHELL := bash
.SHELLFLAGS := -o pipefail -c
log = 2>&1 | tee -a $(LOGS)/$@.log

ifdef REHEARSE
RESULTS := build/rehearsal
TINY := --rehearse
TABLES := build/rehearsal/tables
TUNING := --seconds 6 --tokens 32 --only "length 48, forward"
ONLY := -k "test_several_blocks and relu"
endif

$(LOGS):
	mkdir -p $@

gpu-check:
	$(MAKE) gpu-build
	$(MAKE) -j1 --keep-going gpu-tests gpu-sanitize gpu-bench gpu-bench-models gpu-bench-seq2seq \
		gpu-bench-encoders

gpu-build: | $(LOGS)
	FASTFORMER_REQUIRE_EXTENSION=1 FASTFORMER_CUDA_ARCHS=$$($(PYTHON) -c "import torch; \
		print('%d%d' % torch.cuda.get_device_capability() if torch.cuda.is_available() else 90)") \
		$(PYTHON) setup.py build_ext $(if $(REHEARSE),--build-lib $(RESULTS),--inplace) $(log)

gpu-tests: | $(LOGS)
	$(LIMIT) 460 $(PYTEST) $(if $(REHEARSE),tests/ops/test_activation.py,-n $(JOBS) --dist loadgroup) \
		-m "not offline" $(ONLY) $(log)

# Without the caching allocator, an access past a tensor's end is past its allocation's end too.
gpu-sanitize: | $(LOGS)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(LIMIT) 300 $(call sanitizer,--tool memcheck) \
		$(PYTEST) tests/ops -m sanitize $(ONLY) $(log)
	$(LIMIT) 150 $(call sanitizer,--tool racecheck --kernel-name kns=fastformer) \
		$(PYTEST) tests/ops/test_activation.py tests/ops/test_decoding.py -m sanitize $(ONLY) $(log)

# A parallel pass fills the compilers' caches, and then one process does the timing.
define benchmark
	-$(if $(REHEARSE),,$(LIMIT) 220 $(PYTEST) $(1) --warm -n $(2) -k "$(3)" $(log))
	$(LIMIT) $(if $(REHEARSE),600,240) $(PYTEST) $(1) $(TINY) --results=$(RESULTS) $(log)
endef

gpu-bench: | $(LOGS)
	$(call benchmark,$(KERNELS),8,fastformer or compile or Flex)

gpu-bench-models: | $(LOGS)
	$(call benchmark,$(MODELS),6,fastformer or compile)

gpu-bench-seq2seq: | $(LOGS)
	$(call benchmark,benchmarks/test_seq2seq.py,5,fastformer or compile)

gpu-bench-encoders: | $(LOGS)
	$(call benchmark,benchmarks/test_masked_lm.py benchmarks/test_encoders.py,6,fastformer or compile)

# Its table ships with the package, once it is committed.
gpu-sweep: | $(LOGS)
	$(LIMIT) 470 $(PYTHON) -m fastformer tune --output $(TABLES) $(TUNING) $(log)

# Every stage at tiny sizes on the simulator, so that a typo never costs a GPU run.
rehearse: $(VENV)/dev
	rm -rf build/rehearsal
	$(MAKE) REHEARSE=1 PYTHON="$(SIMULATED)" JOBS=$(JOBS) LOGS=build/rehearsal gpu-check gpu-sweep
	$(MAKE) bench ARGS="-q --rehearse --results=build/rehearsal -k 'not test_sst2 and not test_t5'"
	$(VENV)/bin/python -m benchmarks.report --results build/rehearsal --docs build/rehearsal
