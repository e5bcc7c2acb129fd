global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: maskwork
    file_sd_configs:
      # One entry per run folder. Prometheus allows a * only in the last part of a path,
      # so for many runs, link each one's file into the targets folder.
      - files:
          - targets/*.json
        refresh_interval: 30s
