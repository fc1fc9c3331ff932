- name: Write gpufence.toml, with mode {{ _gpufence_step }}
  ansible.builtin.template:
    src: gpufence.toml.j2
    dest: /etc/gpufence/gpufence.toml
    owner: root
    group: root
    mode: "0644"
    backup: "{{ _gpufence_is_first_step and _gpufence_own_lines | length > 0 }}"
    validate: "{{ _gpufence }} daemon --check --config %s"

# Mode off leaves a running daemon alone, because it removes the guard after the last fenced job.
- name: Enable and start the daemon
  ansible.builtin.systemd:
    name: gpufence.service
    enabled: true
    state: "{{ 'restarted' if _gpufence_old_mode == 'disarmed' else 'started' }}"
  when: _gpufence_is_first_step and _gpufence_step != "off"

# Also when the file has not changed, since an earlier run may have stopped before its reload.
- name: Reload
  ansible.builtin.command:
    argv: ["{{ _gpufence }}", reload, --json]
  register: _gpufence_reload
  # With no daemon, it lists the mode as a change every time.
  changed_when: >-
    _gpufence_reload.rc == 0 and (_gpufence_reload.stdout | from_json).changes | length > 0
    and (_gpufence_had_daemon | bool or _gpufence_step != _gpufence_old_mode)
  when: not ansible_check_mode
