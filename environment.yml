# `make` builds this into ./.venv. By hand: conda env create -f environment.yml
# Ollama is left out on purpose: it would shadow yours. It is installed, apart, only if you have none.
name: prompt-cache-lab
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - pip:
      # pandas, numpy, matplotlib, seaborn, jupyterlab, papermill, requests and the rest: see pyproject.toml
      - --editable .
