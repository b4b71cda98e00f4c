- name: Roll the kit out
  vars:
    # Ansible would look for a relative path beside the playbook.
    edgespec_source: "{{ [lookup('env', 'PWD'), edgespec_kit | expanduser] | path_join }}"
    edgespec_arguments:
      sums: "{{ lookup('file', edgespec_source ~ '/SHA256SUMS') }}"
      tune: "{{ edgespec_tune }}"
      check_command: "{{ edgespec_check_command }}"
      allow_degraded: "{{ edgespec_allow_degraded }}"
      root: "{{ edgespec_root }}"
  block:
    - name: Read the kit's files
      ansible.builtin.command:
        argv: [sha256sum, --quiet, --strict, --check, SHA256SUMS]
        chdir: "{{ edgespec_source }}"
      delegate_to: localhost
      become: false
      vars:
        ansible_become: false
      register: edgespec_sums
      check_mode: false
      changed_when: false
      failed_when: false

    - name: Require a whole kit
      ansible.builtin.fail:
        msg: >-
          {{ edgespec_source }} is damaged, or is not a kit
          ({{ edgespec_sums.stdout_lines | default([]) | first | default('no checksums') }});
          make it again with `edgespec kit`.
      when: edgespec_sums.rc | default(1) != 0

    - name: Find what the board lacks
      edgespec_kit:
        state: staged
        kit: "{{ edgespec_arguments }}"
      register: edgespec_staged

    - name: Send it
      ansible.builtin.copy:
        src: "{{ edgespec_source }}/{{ item }}"
        dest: "{{ edgespec_staged.folder }}/{{ item }}"
        mode: "0644"
        decrypt: false
      loop: "{{ edgespec_staged.missing }}"
      # The configuration may hold the API key.
      diff: false
      when: not ansible_check_mode

    # The board checks and rolls back by itself, so a lost connection leaves nothing half done.
    - name: Install the kit, behind its health check
      edgespec_kit:
        state: installed
        kit: "{{ edgespec_arguments }}"
      async: "{{ edgespec_timeout_s }}"
      poll: "{{ edgespec_poll_s }}"
      when: edgespec_staged is changed and not ansible_check_mode
