# A failure on one node stops them all: slurm.conf is cluster-wide, and a missing hook drains a node.
- name: Install the package
  any_errors_fatal: true
  block:
    - name: Install the package by name
      ansible.builtin.package:
        name: "{{ gpufence_package_name }}"
        state: present
      when: not gpufence_package_file

    - name: Copy the package
      ansible.builtin.copy:
        src: "{{ gpufence_package_file }}"
        dest: "{{ _gpufence_package_copy | dirname }}/"
        mode: "0644"
      register: _gpufence_copy
      when: gpufence_package_file | length > 0

    - name: Install the copy
      # In check mode there may be no copy to look into.
      when: gpufence_package_file | length > 0 and not (ansible_check_mode and _gpufence_copy is changed)
      block:
        - name: Install the deb
          ansible.builtin.apt:
            deb: "{{ _gpufence_package_copy }}"
          when: not gpufence_package_file.endswith(".rpm")

        - name: Install the rpm
          ansible.builtin.dnf:
            name: "{{ _gpufence_package_copy }}"
            disable_gpg_check: true  # `make rpm` does not sign it
          when: gpufence_package_file.endswith(".rpm")
