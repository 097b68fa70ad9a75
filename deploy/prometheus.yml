# Paths are relative to this file.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # alerts.yml and dashboard.json use this name.
  - job_name: videoinfer
    authorization:
      credentials_file: videoinfer.token
    static_configs:
      - targets: ["127.0.0.1:8000"]
