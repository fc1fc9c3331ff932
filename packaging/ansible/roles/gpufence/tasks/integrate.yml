# A failure on one node stops them all, so that the nodes' copies of slurm.conf stay the same.
- name: Bring the scheduler's files up to date
  any_errors_fatal: true
  vars:
    _gpufence_integrate: >-
      {{ [_gpufence, "integrate", gpufence_scheduler]
         + (["--file", gpufence_integrate_file] if gpufence_integrate_file else []) }}
  block:
    - name: Compare gpufence's lines
      ansible.builtin.command:
        argv: "{{ _gpufence_integrate + ['--check'] }}"
      register: _gpufence_lines
      check_mode: false
      changed_when: _gpufence_lines.stdout.startswith("differs")
      failed_when: _gpufence_lines.rc != 0 and not _gpufence_lines.stdout.startswith("differs")

    - name: Require the hooks on every node
      ansible.builtin.assert:
        that: ansible_play_batch | sort == ansible_play_hosts_all | sort
        fail_msg: >-
          Slurm drains a node that lacks a hook from slurm.conf, and this run has not set up
          {{ ansible_play_hosts_all | difference(ansible_play_batch) | join(", ") }}.
        quiet: true
      when: _gpufence_lines is changed and gpufence_scheduler == "slurm"

    - name: Install gpufence's lines
      ansible.builtin.command:
        argv: "{{ _gpufence_integrate + ['--write'] }}"
      changed_when: true
      when: _gpufence_lines is changed and not ansible_check_mode

# These are no handlers, because they must have run before the node enforces.
- name: Reconfigure the scheduler
  when: _gpufence_lines is changed and gpufence_reconfigure | bool and not ansible_check_mode
  block:
    - name: Reconfigure HTCondor
      ansible.builtin.command: condor_reconfig
      changed_when: true
      when: gpufence_scheduler == "htcondor"

    # One node does it for all, since the command reaches the whole cluster.
    - name: Reconfigure Slurm
      ansible.builtin.command: scontrol reconfigure
      changed_when: true
      when: gpufence_scheduler == "slurm" and inventory_hostname == _gpufence_changed_nodes | first
      vars:
        _gpufence_changed_nodes: >-
          {{ ansible_play_batch | map("extract", hostvars)
             | selectattr("_gpufence_lines", "defined") | selectattr("_gpufence_lines", "changed")
             | selectattr("_gpufence_lines.cmd", "contains", "slurm")
             | map(attribute="inventory_hostname") | list }}
