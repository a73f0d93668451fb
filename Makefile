PYTHON ?= python3
BIN := .venv/bin
# Compiling every installed module takes longer than installing it, so Python compiles those that are used.
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
unexport PYTHONDONTWRITEBYTECODE
# The folder of public corpora. Tests that need it skip without it.
ifdef CORPORA
export BUCKETDATA_CORPORA := $(abspath $(CORPORA))
endif
CLUSTER_PACKAGES := slurmctld slurmd slurm-client munge user-mode-linux nfs-common nfs-kernel-server busybox-static \
  e2fsprogs kmod iproute2
# The tests on two clients, and then those of `make test` with their files on one.
ON_NFS := tests/cluster/test_nfs.py tests/cache/test_races.py tests/cache/test_safety.py tests/cache/test_freshness.py \
  tests/writing

.PHONY: demo test test-cluster test-slurm test-nfs lint docs bench

demo: .venv/.base
	$(BIN)/python examples/demo.py $(if $(DATA),"$(DATA)")
	rm -rf runs/demo
	$(BIN)/python examples/parsing/train.py --out runs/demo

test: .venv/.test
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

test-cluster: test-nfs test-slurm

test-slurm: .venv/.cluster
	tests/cluster/slurm $(BIN)/python -m pytest tests/cluster/test_slurm.py $(ARGS)

test-nfs: .venv/.cluster
	for version in 3 4.2; do \
	  tests/cluster/nfs $$version $(BIN)/python -m pytest -p no:cacheprovider --basetemp /mnt/a/tests $(ON_NFS) $(ARGS) || exit; \
	done

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.test
	$(BIN)/python -m docs.reference
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/site
	cp build/site/README.html build/site/index.html

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

.venv/.base: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1'
	$(PIP) -c constraints.txt -e .
	touch $@

# SuPar is an oracle and a peer. Its data layer needs none of the packages that it asks for.
.venv/.test: .venv/.base
	$(PIP) -c constraints.txt -e '.[trees,transformers,plot,dask]' --group test --group s3 --group lint --group docs
	$(PIP) -c constraints.txt --no-deps supar
	touch $@

.venv/.cluster: .venv/.test
	$(PIP) -c constraints.txt --group cluster
	dpkg -s $(CLUSTER_PACKAGES) > /dev/null 2>&1 || { apt-get update -qq && \
	  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $(CLUSTER_PACKAGES); }
	touch $@

.venv/.bench: .venv/.test
	$(PIP) -c constraints.txt --group bench
	touch $@
