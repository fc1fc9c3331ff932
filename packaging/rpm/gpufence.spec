# It packs a tree that is already built and stripped.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none

Name: gpufence
Version: @VERSION@
Release: @RELEASE@
Summary: GPU isolation for HTCondor and Slurm nodes
Group: System/Daemons
# Its own, the C library in the wrapper, and the Python libraries that it carries.
License: Apache-2.0 AND LGPL-2.1-or-later AND MIT AND BSD-2-Clause AND BSD-3-Clause
Packager: @PACKAGER@
AutoReqProv: no
Requires: /usr/bin/python3
Requires: (@RPM_PYTHONS@)
Requires: libc.so.6(GLIBC_@GLIBC@)(64bit)

%description
gpufence makes the kernel enforce a batch scheduler's GPU assignments. A job
can open only the GPUs that it was given, and a GPU goes to its next job only
when no process of the last one holds it.

Nothing changes until the service is enabled, and it starts in audit mode.

%prep

%build

%install
cp -a %{tree}/. %{buildroot}

%pre
[ "$1" = 1 ] || exit 0
@BEFORE_INSTALL@

# Not in the post script: the old version's files are still there then.
%posttrans
/usr/bin/gpufence package installed

%preun
[ "$1" != 0 ] || /usr/bin/gpufence package removing

%postun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
	systemctl daemon-reload || :
fi

%files
%dir /etc/gpufence
# Its absence means enforce, so an upgrade must not bring it back.
%config(missingok,noreplace) /etc/gpufence/gpufence.toml
/usr/bin/gpufence
/usr/lib/gpufence
/usr/lib/systemd/system/gpufence*
/usr/lib/udev/rules.d/60-gpufence.rules
/usr/share/bash-completion/completions/gpufence
/usr/share/fish/vendor_completions.d/gpufence.fish
/usr/share/zsh/site-functions/_gpufence
/usr/share/gpufence
%ghost %dir %verify(not mode) %attr(0755,root,root) /var/log/gpufence
%doc /usr/share/doc/gpufence
%doc /usr/share/man/man1/gpufence*
%license /usr/share/licenses/gpufence

%changelog
* @RPM_DATE@ @PACKAGER@ - @VERSION@-@RELEASE@
- Version @VERSION@
