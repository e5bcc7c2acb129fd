"""One record per step, shown on the terminal, in metrics.jsonl, to Prometheus and to TensorBoard."""
