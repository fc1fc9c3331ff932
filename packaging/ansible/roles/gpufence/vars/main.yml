# Another gpufence can come first on PATH.
_gpufence: /usr/bin/gpufence
_gpufence_package_copy: /var/cache/gpufence/{{ gpufence_package_file | basename }}

# YAML reads a bare off as false.
_gpufence_goal: "{{ 'off' if gpufence_mode is false else gpufence_mode }}"

_gpufence_samples: "{{ (_gpufence_before.stdout | from_json).metrics | selectattr('value') | list }}"
_gpufence_had_daemon: "{{ 'gpufence_daemon_up' in _gpufence_samples | map(attribute='name') }}"
_gpufence_old_mode: >-
  {{ (_gpufence_samples | selectattr('name', 'eq', 'gpufence_mode') | first).labels.mode }}
_gpufence_begins_enforcing: "{{ _gpufence_goal == 'enforce' and _gpufence_old_mode != 'enforce' }}"

# The lines of a gpufence.toml that neither this role nor the package wrote.
_gpufence_text: "{{ _gpufence_file.content | default('') | b64decode }}"
_gpufence_own_lines: >-
  {{ [] if _gpufence_text.startswith("# Ansible's gpufence role")
     else _gpufence_text.splitlines() | map("trim") | select | reject("match", "#")
          | reject("eq", 'mode = "audit"') | list }}
