rule_files: [alerts.yml]
scrape_configs:
  - job_name: edgespec
    authorization:
      # The boards' api_key, alone in a file.
      credentials_file: edgespec.key
    static_configs:
      - targets: ["robot-1:8000", "robot-2:8000", "robot-3:8000"]
