# On Debian and Ubuntu, each target installs what it needs. Run them with sudo.
PYTHON ?= python3
VENV := build/venv
BIN := $(VENV)/bin
SOURCES := pyproject.toml setup.py $(wildcard hooks/slurm/* packaging/systemd/*) \
	$(shell find bpf enforcer hooks -name __pycache__ -prune -o \( -type d -o -name '*.py' -o -name '*.[ch]' \) -print)
WARNINGS := -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wformat=2 -Wstrict-prototypes -Werror
PYTEST := $(BIN)/pytest --dist loadscope
DRIVER := PYTHONPATH=tests $(BIN)/python -m
ALTERNATIVES := sudo psmisc lsof
export SLURM_VERSIONS ?= 24 26
export PYTHONS ?= 3.10 3.15
export PYTHONDONTWRITEBYTECODE := 1

POOLS := build/htcondor-23/.ready build/htcondor-25/.ready build/apptainer/.ready build/docker/.ready \
	$(SLURM_VERSIONS:%=build/slurm-%/.ready)
OLD_KERNELS := build/linux-5.10/.ready build/linux-6.1/.ready
FOR_ALL_TESTS := build/containers/.ready build/systemd/.ready $(POOLS) $(OLD_KERNELS) dist/.deb dist/.rpm \
	build/ansible/.ready build/prometheus/.ready \
	build/released/.ready $(PYTHONS:%=build/python-%/.ready)

.PHONY: demo test test-all test-kernels test-arm64 test-hardware test-samples storm fuzz bench scenarios
.PHONY: lint wheel deb rpm clean root tools

demo: root $(VENV)/.installed
	@$(BIN)/gpufence demo

# TESTS narrows either run: sudo make test TESTS='tests/kernel -k disarm'
test: root $(VENV)/.dev build/promtool/.ready
	@packaging/apt-ensure iproute2 procps util-linux
	$(PYTEST) --numprocesses 4 $(or $(TESTS),tests/unit tests/fuzz tests/kernel tests/scenarios -m 'not slow')

test-all: root $(VENV)/.dev tools
	@packaging/apt-ensure $(ALTERNATIVES)
	@$(MAKE) --no-print-directory --jobs 3 build/promtool/.ready $(FOR_ALL_TESTS)
ifdef TESTS
	$(PYTEST) --numprocesses 2 $(TESTS)
else
	@$(MAKE) --no-print-directory test
	@# These mostly wait, and each of the rest takes a whole core.
	$(PYTEST) --numprocesses 5 --dist loadgroup --no-loadscope-reorder \
		tests/scenarios tests/schedulers tests/hardware
	$(PYTEST) --numprocesses 2 --dist load --maxschedchunk 1 -m slow \
		tests/vm tests/packaging tests/kernel tests/storm tests/bench
endif

# KERNEL_TESTS chooses others than the usual few: KERNEL_TESTS=tests/kernel/test_handover.py
test-kernels: root $(VENV)/.dev $(OLD_KERNELS)
	$(BIN)/pytest --numprocesses 2 -rP tests/vm/test_old_kernels.py

test-arm64: root $(VENV)/.dev build/arm64/.ready
	@packaging/apt-ensure git qemu-system-arm util-linux
	$(BIN)/pytest --capture no tests/vm/arm64.py

test-hardware: root $(VENV)/.installed
	@$(BIN)/gpufence selftest

# SAMPLES is a folder of real drivers' files, laid out as that module says.
test-samples: $(VENV)/.dev
	SAMPLES='$(SAMPLES)' $(BIN)/pytest tests/samples/check_nvidia.py

storm: root $(VENV)/.dev build/released/.ready
	@packaging/apt-ensure util-linux
	@$(DRIVER) storm --log build/storm.log $(SEED:%=--seed %) $(LEASES:%=--leases %)

fuzz: $(VENV)/.dev
	FUZZ_EXAMPLES=$(or $(EXAMPLES),5000) $(BIN)/pytest --numprocesses auto --timeout 0 tests/fuzz

# BENCH chooses among them: sudo make bench BENCH='opens scans'
bench: root $(VENV)/.dev $(addsuffix /.ready,$(addprefix build/,docker htcondor-25 released slurm-26))
	@packaging/apt-ensure iproute2 util-linux $(ALTERNATIVES)
	@$(DRIVER) bench $(BENCH)

scenarios: root $(VENV)/.dev build/docker/.ready build/htcondor-25/.ready build/slurm-26/.ready
	@packaging/apt-ensure iproute2 procps util-linux
	@$(DRIVER) scenarios

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(CC) -std=c11 -O2 $(WARNINGS) -o /dev/null hooks/htcondor/*.c hooks/common/*.c
	$(CC) -std=c11 -O2 $(WARNINGS) -o /dev/null hooks/htcondor/docker/*.c hooks/htcondor/ask.c hooks/common/*.c
	$(CC) -std=c11 -O2 $(WARNINGS) -o /dev/null -DHOOK='"prolog"' hooks/slurm/*.c hooks/common/*.c
	$(CC) -std=c11 -O2 $(WARNINGS) -c -o /dev/null enforcer/nvml.c
	$(CC) -std=gnu11 -O2 $(WARNINGS) -Wno-unused-function -c -o /dev/null bpf/shim.c

# Always afresh, since RELEASE or PACKAGER may have changed.
wheel deb rpm:
	@rm -f dist/.$@
	@$(MAKE) --no-print-directory dist/.$@

dist/.wheel: $(SOURCES) | $(VENV)/.dev
	@rm -f dist/*.whl dist/*.tar.gz
	@# Some Pythons would have their own path written into each library.
	LDSHARED='$(CC) -shared' $(BIN)/python -m build --quiet --outdir dist
	@touch $@

dist/.deb: NEEDS := binutils dpkg
dist/.rpm: NEEDS := binutils rpm
dist/.deb dist/.rpm: dist/.%: dist/.wheel $(shell find packaging docs -type f) $(wildcard *.md)
	@packaging/apt-ensure $(NEEDS)
	@rm -f dist/*.$*
	$(BIN)/python packaging/build.py $* dist/*.whl dist
	@touch $@

# The first release, for the test of an upgrade.
RELEASED := 90dc155
build/released/.ready: | tools
	@rm -rf $(@D) && mkdir -p $(@D)/source
	git archive --output $(@D)/source.tar $(RELEASED)
	tar -x -f $(@D)/source.tar -C $(@D)/source
	$(PYTHON) -m venv $(@D)/venv
	$(@D)/venv/bin/pip install --quiet $(@D)/source
	@rm -r $(@D)/source $(@D)/source.tar
	@touch $@

clean:
	rm -rf build dist *.egg-info

root:
	@[ "$$(id -u)" = 0 ] || { echo "This needs root, to load an eBPF program: sudo make $(MAKECMDGOALS)" >&2; exit 1; }

$(BIN)/pip:
	@packaging/apt-ensure gcc libc6-dev python3-dev python3-venv
	$(PYTHON) -m venv $(VENV)

# A real install, not an editable one, so that the tests see what users get.
$(VENV)/.installed: $(SOURCES) | $(BIN)/pip
	@rm -rf build/lib.* build/temp.*
	$(BIN)/pip install --quiet .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/.installed
	$(BIN)/pip install --quiet '.[dev]'
	@touch $@

include tests/debian/images.mk
