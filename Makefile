# On Debian and Ubuntu, `sudo make demo` and `sudo make test` install what they need.
PYTHON ?= python3
VENV := build/venv
BIN := $(VENV)/bin
SOURCES := pyproject.toml setup.py $(wildcard hooks/slurm/*) \
	$(shell find bpf enforcer hooks -name __pycache__ -prune -o \( -type d -o -name '*.py' -o -name '*.[ch]' \) -print)
WARNINGS := -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wformat=2 -Wstrict-prototypes -Werror
PYTEST := $(BIN)/pytest --dist loadscope
# They run by themselves, because each guest takes a whole core.
IN_GUESTS := tests/vm tests/schedulers/slurm/test_emulated.py
export SLURM_VERSIONS ?= 24 26
export PYTHONDONTWRITEBYTECODE := 1

.PHONY: demo test test-hardware lint clean root unpackers

demo: root $(VENV)/.installed
	@$(BIN)/gpufence demo

# TESTS narrows the run: sudo make test TESTS='tests/kernel -k disarm'
test: root $(VENV)/.dev build/htcondor-23/.ready build/htcondor-25/.ready build/apptainer/.ready \
		build/promtool/.ready $(SLURM_VERSIONS:%=build/slurm-%/.ready)
	@packaging/apt-ensure iproute2 procps qemu-system-x86 util-linux
ifdef TESTS
	$(PYTEST) --numprocesses 2 $(TESTS)
else
	$(PYTEST) --numprocesses 3 $(IN_GUESTS:%=--ignore %)
	$(PYTEST) --numprocesses 2 $(IN_GUESTS)
endif

test-hardware: root $(VENV)/.dev
	$(BIN)/pytest -rsP tests/hardware -k test_on_real_gpus

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(CC) -std=c11 -O2 $(WARNINGS) -o /dev/null hooks/htcondor/*.c
	$(CC) -std=c11 -O2 $(WARNINGS) -c -o /dev/null enforcer/nvml.c
	$(CC) -std=gnu11 -O2 $(WARNINGS) -Wno-unused-function -c -o /dev/null bpf/shim.c

clean:
	rm -rf build *.egg-info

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

build/htcondor-23/.ready: SUITE := trixie
build/htcondor-25/.ready: SUITE := forky
build/htcondor-%/.ready: tests/debian/unpack tests/debian/relocate | unpackers
	tests/debian/unpack $(SUITE) $(@D) condor openssh-server
	tests/debian/relocate $(@D) /run/htcondor
	@touch $@

# No release of Debian has it. Once moved, it looks for etc and var above each of its programs.
build/apptainer/.ready: tests/debian/unpack tests/debian/relocate | unpackers
	tests/debian/unpack sid $(@D) apptainer
	tests/debian/relocate $(@D) /run/apptainer
	ln -rs $(@D)/etc $(@D)/var $(@D)/usr
	ln -rs $(@D)/etc $(@D)/var $(@D)/usr/lib
	@touch $@

build/promtool/.ready: tests/debian/unpack | unpackers
	tests/debian/unpack trixie $(@D) promtool
	@touch $@

build/slurm-22/.ready: SUITE := bookworm
build/slurm-24/.ready: SUITE := trixie
build/slurm-26/.ready: SUITE := forky
build/slurm-%/.ready: tests/debian/unpack tests/debian/make-guest tests/debian/unified.c | unpackers
	tests/debian/make-guest $(SUITE) $(@D) munge slurm-client slurmctld slurmd
	$(CC) -std=c11 -O2 $(WARNINGS) -U_FORTIFY_SOURCE -shared -fPIC -o $(@D)/root/usr/lib/unified.so tests/debian/unified.c
	@touch $@

unpackers:
	@packaging/apt-ensure ca-certificates debian-archive-keyring e2fsprogs patchelf
