# ansible-playbook -i INVENTORY jetson/ansible/rollout.yml -e edgespec_kit=KIT

# Or a board that is switched off could take the first place, and a whole batch go untried.
- name: Find the boards that are on
  hosts: edgespec
  gather_facts: false
  tasks:
    - name: Reach the board
      ansible.builtin.raw: "true"
      register: edgespec_greeting
      ignore_unreachable: true
      changed_when: false
      check_mode: false

    - name: Note that it is on
      ansible.builtin.group_by:
        key: edgespec_reached
      when: edgespec_greeting is reachable
      changed_when: false

- name: Roll the kit out, to one board and then in batches
  hosts: edgespec:&edgespec_reached
  serial: [1, "{{ edgespec_batch | default('25%') }}"]
  any_errors_fatal: true
  gather_facts: false
  become: true
  roles: [edgespec]

- name: Name the boards that were left out
  hosts: edgespec
  gather_facts: false
  tasks:
    - name: Require that the board was reached
      ansible.builtin.fail:
        msg: This board was not reached, and is unchanged; run the same command when it is on.
      when: edgespec_greeting is unreachable
