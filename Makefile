PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
LOWEST ?= $(VENV)-lowest
INSTALLED = $(VENV)/.installed
PYTEST = $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

# $(call option,--flag,NAME): the flag and NAME's value as one quoted word, if NAME is set.
option = $(if $(value $(2)),$(1) '$(subst ','\'',$(value $(2)))')

.PHONY: help install sweep tables complexity dashboard test test-slow test-lowest lint bench gpu-check soak
help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-11s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: $(INSTALLED) ## Create .venv with the tested versions; other targets do so when needed

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 15) else "error: the tested versions need Python 3.11 to 3.14; choose one with PYTHON=")'
	@echo "Installing into $(VENV), which takes a few minutes." >&2
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]' >&2
	@touch $@

sweep: $(INSTALLED) ## Train and tabulate: SWEEP=heads [CONFIG= SEEDS= SETTLE=1 JOBS= DEVICES= STUDY= ARGS=]
	@$(BIN)/ablations sweep $(or $(SWEEP),$(error name a sweep, as in: make sweep SWEEP=heads)) \
		$(call option,--config,CONFIG) $(call option,--seeds,SEEDS) $(call option,--jobs,JOBS) \
		$(call option,--devices,DEVICES) $(call option,--study,STUDY) \
		$(if $(filter-out 0,$(SETTLE)),--settle) $(ARGS)

tables: $(INSTALLED) ## Rebuild the tables from records [STUDY= ARGS=]
	@$(BIN)/ablations tables $(call option,--study,STUDY) $(ARGS)

complexity: $(INSTALLED) ## Measure Table 1 [STUDY= ARGS=]
	@$(BIN)/ablations complexity $(call option,--study,STUDY) $(ARGS)

dashboard: $(INSTALLED) ## Serve the live page, the report and Optuna's dashboard [STUDY= ARGS=]
	@$(BIN)/ablations dashboard $(call option,--study,STUDY) $(ARGS)

test: $(INSTALLED) ## Run the tests [ARGS=]
	$(PYTEST) $(ARGS)

test-slow: $(INSTALLED) ## Run the slow tests: Slurm, PostgreSQL, W&B agents, Chromium, the wheel [ARGS=]
	$(PYTEST) --numprocesses 3 -m slow $(ARGS)

test-lowest: ## Run the tests on the lowest versions that pyproject.toml allows [ARGS=]
	$(PYTHON) -m venv $(LOWEST)
	sed -nE 's/.*"([a-z0-9._-]+)(\[[a-z]+\])?>=([0-9.]+)".*/\1==\3/p' pyproject.toml > $(LOWEST)/lowest.txt
	$(LOWEST)/bin/python -m pip install --quiet --constraint $(LOWEST)/lowest.txt --editable '.[dev]'
	$(subst $(BIN),$(LOWEST)/bin,$(PYTEST)) $(ARGS)

lint: $(INSTALLED) ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(INSTALLED) ## Measure speed and memory against peers [ARGS=]
	@$(BIN)/python -m benchmarks $(ARGS)

gpu-check: $(INSTALLED) ## Test and measure a GPU, with no corpus or network [ARGS=]
	@$(BIN)/python -m benchmarks.gpu_check $(ARGS)

soak: $(INSTALLED) ## Kill a toy sweep 30 times, and compare it with a clean one [ARGS=]
	@$(BIN)/python -m benchmarks.soak $(ARGS)
