# Prometheus's settings for scraping the DaemonSet's pods.
global:
  # It must be shorter than the daemon's --window, or a spike can fall between two scrapes.
  scrape_interval: 30s
rule_files: [rules.yml]
scrape_configs:
  - job_name: gputrace
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [gputrace]}
    # The labels `namespace` and `pod` are the workload's, so the daemon's own are not added.
    relabel_configs:
      - {action: keep, source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics}
      - {target_label: instance, source_labels: [__meta_kubernetes_pod_node_name]}
