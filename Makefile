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
	grep -v '^torch==' constraints.txt > $(VENV)/constraints.txt
	"$(BIN)/python" -m pip install -q -c $(VENV)/constraints.txt --upgrade pip
	"$(BIN)/python" -m pip install -q -c $(VENV)/constraints.txt torch==$(TORCH) --group site --group test $(BOUND)
	touch $@

$(VENV)/.built: $(VENV)/.installed $(shell find kernels -type f)
	"$(BIN)/python" -m pip install -q -c $(VENV)/constraints.txt -e '.[lab]'
	touch $@

# llama.cpp runs the GGUF files that the tests and a lesson write. It is compiled for this machine, since a
# generic build would be no fair peer in the benchmarks.
$(VENV)/.llama: | $(VENV)/.installed
	CMAKE_ARGS='-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_TOOLS=OFF -DLLAMA_CURL=OFF' \
	  "$(BIN)/python" -m pip install -q -c $(VENV)/constraints.txt --no-binary llama-cpp-python --group llama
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
	TUTORIALS=none $(SPHINX) -q build/lab
	mkdir -p build/notebooks
	for notebook in source/tutorials/*.ipynb; do \
	  test -e "build/notebooks/$${notebook##*/}" || cp "$$notebook" build/notebooks; done
	"$(BIN)/jupyter" lab --notebook-dir=build/notebooks build/notebooks/00_start.ipynb

BENCH ?= kernels files models training remote quality calibration decoding export distributed
bench: setup $(VENV)/.llama ## run the benchmarks beside their peers; BENCH=kernels runs one
	set -e; for area in $(BENCH); do "$(BIN)/python" -m benchmarks.$$area; done
	"$(BIN)/python" -m benchmarks.results  # the README's table

TARGET ?= whole_file
fuzz: setup ## fuzz a parser for ten minutes; tests/fuzz lists each TARGET
	"$(BIN)/python" -m pip install -q --group fuzz
	cd tests && "$(BIN)/python" -m fuzz $(TARGET) -max_total_time=600

clean: ## remove the site and the generated notebooks, edited ones too
	rm -rf build source/tutorials source/generated
