# meta/argument_specs.yml describes these.
edgespec_tune: false
edgespec_check_command: ""
edgespec_allow_degraded: false
edgespec_timeout_s: 7200
edgespec_poll_s: 10
edgespec_root: /
