# docs/monitoring.md says what to do about each.
groups:
  - name: maskwork
    rules:
      - alert: MaskworkStalled
        # Ten usual steps, and at least five minutes. A rank that validates or saves is not stalled.
        expr: |
          (time() - max by (run) (maskwork_last_step_timestamp_seconds))
            > (clamp_min(10 * max by (run) (maskwork_step_duration_seconds), 300) or max by (run) (maskwork_step * 0 + 1800))
          unless on (run) (maskwork_phase{phase=~"validation|checkpoint"} == 1 and on (instance) time() - maskwork_heartbeat_timestamp_seconds < 1800)
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.run }} has stopped making steps."

      - record: rank:maskwork_own_work:ratio
        # A run's targets file gives each rank's stage. Where Kubernetes finds the ranks, their metrics give it.
        expr: |
          sum by (run, stage, rank) (
            rate(maskwork_own_work_seconds_total{stage!=""}[5m])
            or label_replace(
              rate(maskwork_own_work_seconds_total{stage=""}[5m]) * on (run, instance) group_left (pipeline_rank) maskwork_run_info,
              "stage", "$1", "pipeline_rank", "(.*)"))

      - alert: MaskworkStraggler
        # Ranks of one pipeline stage do the same work, so only they are compared.
        expr: |
          rank:maskwork_own_work:ratio > on (run, stage) group_left 1.4 * (min by (run, stage) (rank:maskwork_own_work:ratio) > 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ $labels.run }} is slow."

      - alert: MaskworkLossSpikes
        expr: sum by (run) (increase(maskwork_loss_spikes_total[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The loss of {{ $labels.run }} keeps spiking."

      - alert: MaskworkSkippedSteps
        expr: sum by (run) (increase(maskwork_skipped_steps_total[30m])) >= 5
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} is skipping steps."

      - alert: MaskworkRouterCollapsed
        expr: max by (run, layer) (maskwork_experts_starved) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "In {{ $labels.layer }} of {{ $labels.run }}, many experts get almost no tokens."

      - alert: MaskworkCheckpointOld
        # Two intervals and one save, and at least ten minutes. Of an interval in steps and one in time, the shorter counts.
        expr: |
          time() - max by (run) (maskwork_last_checkpoint_timestamp_seconds)
            > clamp_min(max by (run) (2 * (
                (maskwork_checkpoint_interval_steps > 0) * maskwork_step_duration_seconds < maskwork_checkpoint_interval_seconds
                or maskwork_checkpoint_interval_seconds
                or (maskwork_checkpoint_interval_steps > 0) * maskwork_step_duration_seconds
              ) + maskwork_checkpoint_duration_seconds), 600)
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.run }} has no recent checkpoint."

      - alert: MaskworkDataStarved
        expr: sum by (run, rank) (rate(maskwork_phase_seconds_total{phase="data"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ $labels.run }} is waiting for data."

      - alert: MaskworkRankLost
        # A run that ends on purpose empties its targets file.
        expr: max by (run, rank) (up{job="maskwork"}) == 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ $labels.run }} does not answer."

      - alert: MaskworkUploadBehind
        # Only a run with checkpoint.remote has this metric. It rises under a slow store as under an absent one.
        expr: max by (run) (maskwork_upload_lag_seconds) > 900
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "The checkpoints of {{ $labels.run }} do not reach the object store."
