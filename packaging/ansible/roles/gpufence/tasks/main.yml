- name: Check the variables
  ansible.builtin.assert:
    that:
      - gpufence_scheduler in ["htcondor", "slurm", "none"]
      - _gpufence_goal in ["enforce", "audit", "off"]
    fail_msg: Set gpufence_scheduler to htcondor, slurm or none, and gpufence_mode to enforce, audit or off.
    quiet: true

- name: Install the package
  ansible.builtin.import_tasks: install.yml

- name: Read the mode in force
  ansible.builtin.command:
    argv: ["{{ _gpufence }}", metrics, --json]
  register: _gpufence_before
  check_mode: false
  changed_when: false
  # 2 is for a command that is missing. In check mode, nothing has installed it.
  failed_when: _gpufence_before.rc != 0 and not (ansible_check_mode and _gpufence_before.rc == 2)

- name: Set the node up
  when: _gpufence_before.rc == 0
  block:
    - name: Leave a disarmed node alone
      ansible.builtin.fail:
        msg: This node is disarmed. Set gpufence_rearm to true, or gpufence_mode to off.
      when: _gpufence_old_mode == "disarmed" and _gpufence_goal != "off" and not gpufence_rearm | bool

    - name: Read gpufence.toml
      ansible.builtin.slurp:
        src: /etc/gpufence/gpufence.toml
      register: _gpufence_file
      failed_when: false

    # Replacing them could end the enforcement, or take an exempt service's GPU.
    - name: Leave an admin's own settings alone
      ansible.builtin.fail:
        msg: >-
          /etc/gpufence/gpufence.toml has settings that this role did not write:
          {{ _gpufence_own_lines | join("; ") }}. Copy them into gpufence_mode and
          gpufence_settings, and then set gpufence_replace_settings to true.
      when: _gpufence_own_lines | length > 0 and not gpufence_replace_settings | bool

    # This comes before the scheduler, so that backing off works while the scheduler is broken, and
    # no hook runs without its daemon. A node that does not enforce yet goes only as far as audit
    # mode here, since a job that starts without its hook would be denied its GPUs.
    - name: Put the settings into force
      ansible.builtin.include_tasks: settings.yml
      vars:
        _gpufence_step: "{{ 'audit' if _gpufence_begins_enforcing | bool else _gpufence_goal }}"
        _gpufence_is_first_step: true

    - name: Add gpufence to the scheduler
      ansible.builtin.include_tasks: integrate.yml
      when: gpufence_scheduler != "none"

    - name: Write metrics
      ansible.builtin.include_tasks: metrics.yml
      when: gpufence_metrics | bool

    - name: Begin to enforce
      when: _gpufence_begins_enforcing | bool
      block:
        # It tries again because a scheduler takes a moment to load its new lines.
        - name: Require that doctor finds nothing
          ansible.builtin.command:
            argv: ["{{ _gpufence }}", doctor]
          register: _gpufence_doctor
          changed_when: false
          until: _gpufence_doctor.rc == 0
          retries: 2
          delay: 5
          when: gpufence_require_doctor | bool and not ansible_check_mode

        - name: Switch to enforce
          ansible.builtin.include_tasks: settings.yml
          vars:
            _gpufence_step: enforce
            _gpufence_is_first_step: false
