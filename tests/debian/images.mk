# What the tests take from Debian's other releases, and their other Pythons. All of it is in build/.
UNPACK := tests/debian/unpack
MAKE_GUEST := tests/debian/make-guest
UNPACKERS := ca-certificates debian-archive-keyring

tools:
	@packaging/apt-ensure $(UNPACKERS) binutils e2fsprogs git iproute2 lintian mmdebstrap \
		patchelf procps qemu-system-x86 rpm rpmlint util-linux

build/promtool/.ready: $(UNPACK)
	@packaging/apt-ensure $(UNPACKERS)
	$(UNPACK) trixie $(@D) promtool
	@touch $@

build/prometheus/.ready: $(UNPACK) | tools
	$(UNPACK) trixie $(@D) prometheus prometheus-node-exporter
	@touch $@

# A layer under the /usr of an image that has systemd, and no apt.
build/ansible/.ready: $(UNPACK) tests/debian/unified.c | tools
	$(UNPACK) trixie $(@D) ansible-core apt python3-apt xz-utils
	$(CC) -std=c11 -O2 $(WARNINGS) -U_FORTIFY_SOURCE -shared -fPIC \
		-o $(@D)/usr/lib/unified.so tests/debian/unified.c
	@touch $@

build/htcondor-23/.ready: SUITE := trixie
build/htcondor-25/.ready: SUITE := forky
build/htcondor-%/.ready: $(UNPACK) tests/debian/relocate | tools
	$(UNPACK) $(SUITE) $(@D) condor openssh-server
	tests/debian/relocate $(@D) /run/htcondor
	@touch $@

# No release of Debian has it. Once moved, it looks for etc and var above each of its programs.
build/apptainer/.ready: $(UNPACK) tests/debian/relocate | tools
	$(UNPACK) sid $(@D) apptainer
	tests/debian/relocate $(@D) /run/apptainer
	ln -rs $(@D)/etc $(@D)/var $(@D)/usr
	ln -rs $(@D)/etc $(@D)/var $(@D)/usr/lib
	@touch $@

DOCKER := docker.io docker-cli busybox-static
build/docker/.ready: $(UNPACK) tests/debian/relocate | tools
	$(UNPACK) trixie $(@D) $(DOCKER)
	tests/debian/relocate $(@D) /run/debian-docker
	@touch $@

SLURM := munge slurm-client slurmctld slurmd
build/slurm-22/.ready: SUITE := bookworm
build/slurm-24/.ready: SUITE := trixie
build/slurm-26/.ready: SUITE := forky
build/slurm-26/.ready: ALSO := $(DOCKER)
build/slurm-%/.ready: $(UNPACK) $(MAKE_GUEST) tests/debian/unified.c | tools
	$(MAKE_GUEST) $(SUITE) $(@D) $(SLURM) $(ALSO)
	$(CC) -std=c11 -O2 $(WARNINGS) -U_FORTIFY_SOURCE -shared -fPIC \
		-o $(@D)/root/usr/lib/unified.so tests/debian/unified.c
	@touch $@

build/linux-5.10/.ready: SUITE := bullseye
build/linux-6.1/.ready: SUITE := bookworm
# The cloud kernels have nothing that makes a dma-buf.
build/linux-6.1/.ready: KERNEL := generic
build/linux-%/.ready: $(UNPACK) $(MAKE_GUEST) | tools
	KERNEL_SUITE=$(SUITE) KERNEL=$(KERNEL) $(MAKE_GUEST) bookworm $(@D) python3-hypothesis \
		python3-pytest python3-pytest-timeout
	@touch $@

build/systemd/.ready: $(UNPACK) $(MAKE_GUEST) | tools
	$(MAKE_GUEST) trixie $(@D) systemd-sysv dbus udev $(SLURM)
	@touch $@

build/containers/.ready: $(UNPACK) $(MAKE_GUEST) | tools
	$(MAKE_GUEST) trixie $(@D) systemd-sysv dbus dbus-user-session libpam-systemd condor \
		$(DOCKER) podman crun uidmap
	@touch $@

# GH200 and GB200 nodes often have large pages, so this kernel has pages of 16 KiB.
build/arm64/.ready: $(UNPACK) $(MAKE_GUEST)
	@packaging/apt-ensure $(UNPACKERS) cpio e2fsprogs kmod
	ARCHITECTURE=arm64 KERNEL=16k $(MAKE_GUEST) trixie $(@D) diffutils dpkg gcc libc6-dev \
		python3-build python3-cffi python3-dev python3-hypothesis python3-pip python3-pytest \
		python3-pytest-timeout python3-setuptools
	@touch $@

# No release of Debian has 3.10.
build/python-%/.ready:
	@rm -rf $(@D)
	@if python$* -c '' 2>/dev/null; then python$* -m venv --without-pip $(@D); \
	elif command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge python=$*; \
	else echo "Put python$* or micromamba on PATH, or leave $* out of PYTHONS." >&2; exit 1; fi
	@touch $@
