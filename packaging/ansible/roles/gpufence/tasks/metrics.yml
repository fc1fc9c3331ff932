# With no owner or mode, so that a directory which node_exporter's package has made keeps its own.
- name: Make the textfile directory, and the units' own
  ansible.builtin.file:
    path: "{{ item }}"
    state: directory
  loop:
    - "{{ gpufence_metrics_directory }}"
    - /etc/systemd/system/gpufence-metrics.service.d
    - /etc/systemd/system/gpufence-doctor.service.d

- name: Tell the units where to write
  ansible.builtin.template:
    src: output.conf.j2
    dest: /etc/systemd/system/{{ item.unit }}.service.d/output.conf
    mode: "0644"
  loop:
    - {unit: gpufence-metrics, file: gpufence.prom}
    - {unit: gpufence-doctor, file: gpufence-doctor.prom}
  register: _gpufence_outputs

- name: Enable and start the timers
  ansible.builtin.systemd:
    name: "{{ item }}"
    enabled: true
    state: started
    daemon_reload: "{{ _gpufence_outputs is changed }}"
  loop: [gpufence-metrics.timer, gpufence-doctor.timer]
