# For a Prometheus in the cluster, whose service account may list and watch pods.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - ../prometheus/alerts.yml

scrape_configs:
  - job_name: maskwork
    kubernetes_sd_configs:
      - role: pod
    relabel_configs:
      # A pod that has ended is no lost rank.
      - action: keep
        source_labels:
          - __meta_kubernetes_pod_label_app_kubernetes_io_name
          - __meta_kubernetes_pod_phase
          - __meta_kubernetes_pod_container_port_name
        regex: maskwork;Running;metrics-\d+
      - target_label: run
        source_labels: [__meta_kubernetes_pod_controller_name]
      # Relabelling cannot multiply, so the rank is written POD/RANK_IN_POD, such as 1/3.
      - target_label: rank
        source_labels:
          - __meta_kubernetes_pod_annotation_batch_kubernetes_io_job_completion_index
          - __meta_kubernetes_pod_container_port_name
        regex: (\d+);metrics-(\d+)
        replacement: $1/$2
