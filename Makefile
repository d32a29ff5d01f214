# `make help` lists the targets. Each one first brings its virtual environment up to date.
PYTHON ?= python3
PINNED := $(shell sed -n 's/^torch==//p' constraints.txt)
TORCH ?= $(PINNED)

ifeq ($(TORCH),$(PINNED))
VENV := .venv
SITE := build/html
BOUND := --group torch-bound
SELECT := not site
else
# torchao and ExecuTorch follow one torch release, so another release goes without them.
VENV := .venv-$(TORCH)
SITE := build/html-$(TORCH)
SELECT := not site and not torch_bound
endif

# The oldest torch that we support is Colab's, and is tested beside what Colab has with it.
ifeq ($(TORCH),2.11.0)
BESIDE := torchvision==0.26.0 transformers==5.21.1
FREE := |numpy|transformers|tokenizers|huggingface.hub
endif

# Absolute, and first on PATH, so that Jupyter kernels and torchrun use this environment too.
BIN := $(CURDIR)/$(VENV)/bin
export PATH := $(BIN):$(PATH)
export SITE_DIR := $(SITE)
SPHINX := "$(BIN)/sphinx-build" -c . source -W --keep-going
PYTEST := "$(BIN)/pytest" -q -rs

.PHONY: help setup docs test test-library test-site quick lint lab bench fuzz clean

help:
	@sed -n 's/^\([a-z]*\):.*## /make \1: /p' Makefile

setup: $(VENV)/.built ## create the environment, and compile the kernels

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	grep -Ev '^(torch$(FREE))==' constraints.txt > $(VENV)/constraints.txt
	"$(BIN)/python" -m pip install -q -c $(VENV)/constraints.txt --upgrade pip
	"$(BIN)/python" -m pip install -q -c $(VENV)/constraints.txt torch==$(TORCH) $(BESIDE) --group test $(BOUND)
	touch $@

$(VENV)/.built: $(VENV)/.installed $(shell find kernels -type f)
	"$(BIN)/python" -m pip install -q -c $(VENV)/constraints.txt -e '.[site]'
	touch $@

# llama.cpp runs the GGUF files that the tests and a lesson write. It comes as source. Its C++ is slow to
# optimise, so this build leaves all the arithmetic to its C. The benchmarks replace it with a full one.
LLAMA := -DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/tests/llama.cmake
INSTALL_LLAMA := "$(BIN)/python" -m pip install -q -c $(VENV)/constraints.txt --no-cache-dir --group llama
$(VENV)/.llama: | $(VENV)/.installed
	CMAKE_ARGS='$(LLAMA) -DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG -DGGML_CPU_REPACK=OFF -DGGML_LLAMAFILE=OFF' \
	  $(INSTALL_LLAMA)
	touch $@

docs: setup $(VENV)/.llama ## run every tutorial and claim, and write the site to build/html
	$(SPHINX) -E -d build/doctrees-$(TORCH) $(SITE)

lint: setup ## ruff, mypy and the import layers
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy" --cache-dir $(VENV)/mypy-cache
	"$(BIN)/lint-imports"

quick: lint ## lint, and the tests that need no compiler, network or site
	$(PYTEST) -n 2 -m 'not slow and not hub and not torch_bound and not site'

test: lint $(VENV)/.llama ## everything; TORCH=x.y.z runs it on another torch, in its own environment
	$(if $(BOUND),,@echo "Not run on torch $(TORCH): what needs torchao or ExecuTorch.")
	OMP_WAIT_POLICY=PASSIVE $(MAKE) -j2 $(if $(filter output-sync,$(.FEATURES)),-Otarget) test-library test-site

# The two halves take about as long, and run side by side. Idle threads must sleep, or they starve the other.
test-library: setup $(VENV)/.llama
	$(PYTEST) --durations=10 -m '$(SELECT)'

test-site: docs
	$(PYTEST) --durations=10 -m site

lab: setup ## open the generated notebooks in JupyterLab
	"$(BIN)/python" notebooks.py

# A fair peer is optimised throughout, and for this machine.
$(VENV)/.peers: | $(VENV)/.installed
	"$(BIN)/python" -m pip install -q -c $(VENV)/constraints.txt --group bench
	"$(BIN)/python" -m pip install -q --no-deps --upgrade --target $(VENV)/optimum --group optimum
	"$(BIN)/python" -m pip uninstall -q -y llama-cpp-python
	CMAKE_ARGS='$(LLAMA) -DGGML_NATIVE=ON' $(INSTALL_LLAMA)
	touch $@ $(VENV)/.llama

BENCH ?= kernels files models training remote quality shrink fragile convolutions serving calibration \
  decoding export distributed
bench: setup $(VENV)/.peers ## run the benchmarks beside their peers; BENCH=kernels runs one
	set -e; for area in $(BENCH); do "$(BIN)/python" -m benchmarks.$$area; done
	"$(BIN)/python" -m benchmarks.results  # the README's table

TARGET ?= whole_file
fuzz: setup ## fuzz a parser for ten minutes; tests/fuzz lists each TARGET
	"$(BIN)/python" -m pip install -q --group fuzz
	cd tests && "$(BIN)/python" -m fuzz $(TARGET) -max_total_time=600

clean: ## remove the site and the generated notebooks, edited ones too
	rm -rf build source/tutorials source/generated
