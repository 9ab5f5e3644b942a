# Written for GNU Make 3.81, which macOS ships. The logic is in `labutils`; this only sets up and calls it.

PYTHON := .venv/bin/python
LAB := $(PYTHON) -m labutils
CONDA_TOOL := $(firstword $(foreach tool,micromamba mamba conda,$(if $(shell command -v $(tool) 2>/dev/null),$(tool))))

# Caches and settings stay in the checkout.
export PIP_NO_CACHE_DIR := 1
export PIP_DISABLE_PIP_VERSION_CHECK := 1
export PIP_ROOT_USER_ACTION := ignore
export PYTHONNOUSERSITE := 1
export CONDA_PKGS_DIRS := $(CURDIR)/.labutils/conda/pkgs
export CONDA_ALWAYS_YES := true
export MAMBA_ALWAYS_YES := true
export MAMBA_ROOT_PREFIX := $(CURDIR)/.labutils/conda
export XDG_CACHE_HOME := $(CURDIR)/.labutils/cache
export MPLCONFIGDIR := $(CURDIR)/.labutils/cache/matplotlib
export IPYTHONDIR := $(CURDIR)/.labutils/ipython
export JUPYTER_DATA_DIR := $(CURDIR)/.labutils/jupyter
export JUPYTER_CONFIG_DIR := $(CURDIR)/.labutils/jupyter

# Options count only from make's command line: shells and conda set HOST for reasons of their own.
# They reach the command through the environment, so that any value stays one word.
OPTIONS := HOST MODEL DEPTH_MODEL MINUTES TOKENS DEPTH REPEATS ONLY RUN DOWNLOAD YES API_KEY_ENV HEADER ALSO JSON OUT \
	TRACES LOGS AGENTS UPSTREAM PORT FILE REPLAY MY_LOGS PROMPT SERVER_KIND TRY WORKLOAD
GIVEN := $(foreach name,$(.VARIABLES),$(if $(findstring command,$(origin $(name))),$(name)))
ifneq ($(filter-out $(OPTIONS) CONDA_TOOL,$(GIVEN)),)
$(error Unknown option $(filter-out $(OPTIONS) CONDA_TOOL,$(GIVEN)). The options are: $(OPTIONS))
endif
given = $(if $(filter $(1),$(GIVEN)),$(value $(1)))
option = $(if $(call given,$(1)),$(2)"$$$(1)")
switch = $(if $(filter 1 y Y yes YES true,$(call given,$(1))),$(2))
SERVER = $(call option,HOST,--host=) $(call option,MODEL,--model=) $(call switch,DOWNLOAD,--download) \
	$(call option,API_KEY_ENV,--api-key-env=) $(call option,HEADER,--header=) $(call switch,YES,--yes)

.PHONY: help study tune check report explore record audit agents reference bench setup test test-all test-quick lint clean always

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-11s %s\n", $$1, $$2 }' Makefile
	@echo "Options, as in 'make study MINUTES=10': $(OPTIONS)"

study: setup ## Run the notebooks against a real server and write the PDF
	@$(LAB) study $(SERVER) $(call option,DEPTH_MODEL,--depth-model=) $(call option,MINUTES,--minutes=) \
		$(call option,TOKENS,--tokens=) $(call option,DEPTH,--depth=) $(call option,REPEATS,--repeats=) \
		$(call option,ONLY,--only=) $(call option,RUN,--run=) $(call option,TRACES,--traces=) \
		$(call option,LOGS,--logs=) $(call option,PROMPT,--prompt=) $(if $(call given,ALSO),--also $$ALSO)

tune: setup ## Which server settings should I use? Tries them on private servers
	@$(LAB) tune $(call option,SERVER_KIND,--server=) $(call option,HOST,--host=) $(call option,MODEL,--model=) \
		$(call switch,DOWNLOAD,--download) $(call option,MINUTES,--minutes=) $(call option,TOKENS,--tokens=) \
		$(call option,WORKLOAD,--workload=) $(call option,RUN,--run=) $(call switch,JSON,--json) \
		$(if $(call given,TRY),$$(printf ' --try=%s' $$TRY))

check: setup ## Is the prompt cache working on my server and model?
	@$(LAB) check $(SERVER) $(call switch,JSON,--json)

report: setup ## Rebuild the PDF of the newest run, or of RUN, with no server
	@$(LAB) report $(call option,RUN,) $(call option,OUT,--out=)

explore: setup ## Open the explorer in JupyterLab, with no server
	@$(LAB) explore $(call option,RUN,)

record: setup ## Record your agent through a proxy before UPSTREAM (default: Ollama), showing each turn's cached share
	@$(LAB) record $(call option,UPSTREAM,--upstream=) $(call option,PORT,--port=) $(call option,OUT,--out=)

audit: setup ## Explain each cache break in the newest recording, in FILE, or with MY_LOGS=1 in your agents' logs
	@$(LAB) audit $(call option,FILE,) $(SERVER) $(call switch,REPLAY,--replay) $(call switch,JSON,--json) \
		$(call switch,MY_LOGS,--my-logs) $(or $(call option,OUT,--report=),--report)

agents: setup ## Install real coding agents, after asking, and record them in the article's scenarios
	@$(LAB) agents $(call option,AGENTS,) $(call switch,DOWNLOAD,--download)

bench: .venv/.ready-dev ## Time every command, notebook and control, or those of ONLY (downloads two peers, 300 MB)
	@PYTHONPATH=tests $(PYTHON) benchmarks/all.py $(call option,ONLY,)

reference: .venv/.ready-dev ## Measure data/reference again, after `make agents`, with TRACES (downloads SmolLM2-135M, 270 MB)
	PYTHONPATH=tests $(PYTHON) benchmarks/reference.py $(call option,TRACES,)

setup: .venv/.ready ## Build the environment in .venv (the other targets do this themselves)

test: .venv/.ready-dev ## Run the tests, against real servers (downloads llama-server, and SmolLM2-135M of 270 MB)
	$(PYTHON) -m pytest -n 2 --dist worksteal -m "not server and not long"
	$(PYTHON) -m pytest -m "server and not long"

test-all: test ## Run those, and then the longest tests, for which CI has no time
	$(PYTHON) -m pytest -m long

test-quick: .venv/.ready-dev ## Run the tests that need no server and no download, in under a minute
	$(PYTHON) -m pytest -n 2 --dist worksteal -m "not server and not slow and not long"

lint: .venv/.ready-dev ## Run ruff on all code, mypy on the source, and the check that imports run one way
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	.venv/bin/lint-imports --no-cache --no-logo

clean: ## Remove the environment and our Ollama with its models; runs and reports stay
	rm -rf .venv .labutils

# An environment holds its own path in many files, so in a checkout that was moved or copied it is built again.
MOVED := $(shell [ "$$(cat .venv/.created 2>/dev/null)" = "$$(pwd -P)" ] || echo always)

.venv/.created: environment.yml $(MOVED)
	@echo "Setting up .venv with $(or $(CONDA_TOOL),python3); this takes a minute or two, once."
	@rm -rf .venv
ifeq ($(CONDA_TOOL),)
	@python3 scripts/bootstrap.py
else
	@$(CONDA_TOOL) env create --quiet --prefix "$$PWD/.venv" --file environment.yml
endif
	@pwd -P > $@

.venv/.ready: .venv/.created pyproject.toml
	@$(PYTHON) -m pip install --quiet --no-warn-script-location --editable .
	@touch $@

.venv/.ready-dev: .venv/.ready
	@$(PYTHON) -m pip install --quiet --no-warn-script-location --editable ".[dev]"
	@touch $@
