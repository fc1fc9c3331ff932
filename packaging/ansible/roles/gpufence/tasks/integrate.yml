- name: Install gpufence's lines
  ansible.builtin.command:
    argv: >-
      {{ [_gpufence, "integrate", gpufence_scheduler, "--check" if ansible_check_mode else "--write"]
         + (["--file", gpufence_integrate_file] if gpufence_integrate_file else []) }}
  register: _gpufence_lines
  check_mode: false
  changed_when: _gpufence_lines.stdout.startswith(("changed", "differs"))
  failed_when: _gpufence_lines.rc != 0 and not _gpufence_lines.stdout.startswith("differs")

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
