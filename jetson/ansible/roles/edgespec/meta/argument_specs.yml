argument_specs:
  main:
    short_description: Installs a kit, and keeps it only if the service then passes its health check
    options:
      edgespec_kit:
        description: The folder that `edgespec kit` wrote, on this machine.
        type: path
        required: true
      edgespec_tune:
        description: Tune on each board, in about two minutes.
        type: bool
      edgespec_check_command:
        description: A shell command that must also succeed, as root on the board.
        type: str
      edgespec_allow_degraded:
        description: Pass the check although /health names problems.
        type: bool
      edgespec_timeout_s:
        description: The time that a board has for its build, tuning and check.
        type: int
      edgespec_poll_s:
        description: The time between two looks at a board that is installing.
        type: int
      edgespec_root:
        description: For tests, a folder that stands in for the board's file system.
        type: path
