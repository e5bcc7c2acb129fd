# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
- name: MaskworkStalled
  interval: 1m
  input_series:
  - {series: 'maskwork_last_step_timestamp_seconds{run="sick",rank="0",instance="sick:0"}', values: 0+60x10 600x35}
  - {series: 'maskwork_last_step_timestamp_seconds{run="well",rank="0",instance="well:0"}', values: 0+60x45}
  - {series: 'maskwork_last_step_timestamp_seconds{run="saving",rank="0",instance="saving:0"}', values: 0+60x20 1200x25}
  - {series: 'maskwork_step_duration_seconds{run="sick",rank="0",instance="sick:0"}', values: 2x45}
  - {series: 'maskwork_step_duration_seconds{run="well",rank="0",instance="well:0"}', values: 2x45}
  - {series: 'maskwork_step_duration_seconds{run="saving",rank="0",instance="saving:0"}', values: 2x45}
  - {series: 'maskwork_phase{run="saving",rank="0",instance="saving:0",phase="checkpoint"}', values: 1x45}
  - {series: 'maskwork_heartbeat_timestamp_seconds{run="saving",rank="0",instance="saving:0"}', values: 0+60x20 1200x25}
  alert_rule_test:
  - eval_time: 3m
    alertname: MaskworkStalled
    exp_alerts: []
  - eval_time: 40m
    alertname: MaskworkStalled
    exp_alerts:
    - exp_labels: {run: sick, severity: page}
      exp_annotations: {summary: sick has stopped making steps.}
- name: MaskworkStraggler
  interval: 1m
  input_series:
  - {series: 'maskwork_own_work_seconds_total{run="sick",rank="0",instance="sick:0",stage="0"}', values: 0+30x45}
  - {series: 'maskwork_own_work_seconds_total{run="sick",rank="1",instance="sick:1",stage="0"}', values: 0+50x45}
  - {series: 'maskwork_own_work_seconds_total{run="sick",rank="2",instance="sick:2",stage="1"}', values: 0+55x45}
  - {series: 'maskwork_own_work_seconds_total{run="sick",rank="3",instance="sick:3",stage="1"}', values: 0+58x45}
  alert_rule_test:
  - eval_time: 3m
    alertname: MaskworkStraggler
    exp_alerts: []
  - eval_time: 40m
    alertname: MaskworkStraggler
    exp_alerts:
    - exp_labels: {run: sick, rank: '1', stage: '0', severity: warning}
      exp_annotations: {summary: Rank 1 of sick is slow.}
- name: MaskworkStraggler  # under Kubernetes, where targets have no stage
  interval: 1m
  input_series:
  - {series: 'maskwork_own_work_seconds_total{run="sick",rank="0/0",instance="a:0"}', values: 0+30x45}
  - {series: 'maskwork_own_work_seconds_total{run="sick",rank="0/1",instance="a:1"}', values: 0+50x45}
  - {series: 'maskwork_own_work_seconds_total{run="sick",rank="1/0",instance="b:0"}', values: 0+55x45}
  - {series: 'maskwork_run_info{run="sick",rank="0/0",instance="a:0",pipeline_rank="0"}', values: 1x45}
  - {series: 'maskwork_run_info{run="sick",rank="0/1",instance="a:1",pipeline_rank="0"}', values: 1x45}
  - {series: 'maskwork_run_info{run="sick",rank="1/0",instance="b:0",pipeline_rank="1"}', values: 1x45}
  alert_rule_test:
  - eval_time: 40m
    alertname: MaskworkStraggler
    exp_alerts:
    - exp_labels: {run: sick, rank: 0/1, stage: '0', severity: warning}
      exp_annotations: {summary: Rank 0/1 of sick is slow.}
- name: MaskworkLossSpikes
  interval: 1m
  input_series:
  - {series: 'maskwork_loss_spikes_total{run="sick",rank="0",instance="sick:0"}', values: 0x20 1+1x25}
  - {series: 'maskwork_loss_spikes_total{run="well",rank="0",instance="well:0"}', values: 0x20 1x25}
  alert_rule_test:
  - eval_time: 3m
    alertname: MaskworkLossSpikes
    exp_alerts: []
  - eval_time: 40m
    alertname: MaskworkLossSpikes
    exp_alerts:
    - exp_labels: {run: sick, severity: warning}
      exp_annotations: {summary: The loss of sick keeps spiking.}
- name: MaskworkSkippedSteps
  interval: 1m
  input_series:
  - {series: 'maskwork_skipped_steps_total{run="sick",rank="0",instance="sick:0"}', values: 0x20 1+1x25}
  - {series: 'maskwork_skipped_steps_total{run="well",rank="0",instance="well:0"}', values: 0x20 2x25}
  alert_rule_test:
  - eval_time: 3m
    alertname: MaskworkSkippedSteps
    exp_alerts: []
  - eval_time: 40m
    alertname: MaskworkSkippedSteps
    exp_alerts:
    - exp_labels: {run: sick, severity: warning}
      exp_annotations: {summary: sick is skipping steps.}
- name: MaskworkCheckpointOld
  interval: 1m
  input_series:
  - {series: 'maskwork_last_checkpoint_timestamp_seconds{run="sick",rank="0",instance="sick:0"}', values: '0x45'}
  - {series: 'maskwork_checkpoint_interval_steps{run="sick",rank="0",instance="sick:0"}', values: 100x45}
  - {series: 'maskwork_step_duration_seconds{run="sick",rank="0",instance="sick:0"}', values: 2x45}
  - {series: 'maskwork_checkpoint_duration_seconds{run="sick",rank="0",instance="sick:0"}', values: 30x45}
  - {series: 'maskwork_last_checkpoint_timestamp_seconds{run="well",rank="0",instance="well:0"}', values: '0x45'}
  - {series: 'maskwork_checkpoint_interval_steps{run="well",rank="0",instance="well:0"}', values: 1000x45}
  - {series: 'maskwork_step_duration_seconds{run="well",rank="0",instance="well:0"}', values: 2x45}
  - {series: 'maskwork_checkpoint_duration_seconds{run="well",rank="0",instance="well:0"}', values: 30x45}
  - {series: 'maskwork_last_checkpoint_timestamp_seconds{run="never",rank="0",instance="never:0"}', values: '0x45'}
  - {series: 'maskwork_checkpoint_interval_steps{run="never",rank="0",instance="never:0"}', values: '0x45'}
  - {series: 'maskwork_step_duration_seconds{run="never",rank="0",instance="never:0"}', values: 2x45}
  - {series: 'maskwork_checkpoint_duration_seconds{run="never",rank="0",instance="never:0"}', values: 30x45}
  alert_rule_test:
  - eval_time: 3m
    alertname: MaskworkCheckpointOld
    exp_alerts: []
  - eval_time: 40m
    alertname: MaskworkCheckpointOld
    exp_alerts:
    - exp_labels: {run: sick, severity: page}
      exp_annotations: {summary: sick has no recent checkpoint.}
- name: MaskworkCheckpointOld  # with checkpoint.interval
  interval: 1m
  input_series:
  - {series: 'maskwork_last_checkpoint_timestamp_seconds{run="sick"}', values: '0x45'}
  - {series: 'maskwork_checkpoint_interval_steps{run="sick"}', values: 1000x45}
  - {series: 'maskwork_checkpoint_interval_seconds{run="sick"}', values: 600x45}
  - {series: 'maskwork_step_duration_seconds{run="sick"}', values: 2x45}
  - {series: 'maskwork_checkpoint_duration_seconds{run="sick"}', values: 30x45}
  - {series: 'maskwork_last_checkpoint_timestamp_seconds{run="well"}', values: '0x45'}
  - {series: 'maskwork_checkpoint_interval_steps{run="well"}', values: '0x45'}
  - {series: 'maskwork_checkpoint_interval_seconds{run="well"}', values: 1800x45}
  - {series: 'maskwork_step_duration_seconds{run="well"}', values: 2x45}
  - {series: 'maskwork_checkpoint_duration_seconds{run="well"}', values: 30x45}
  alert_rule_test:
  - eval_time: 40m
    alertname: MaskworkCheckpointOld
    exp_alerts:
    - exp_labels: {run: sick, severity: page}
      exp_annotations: {summary: sick has no recent checkpoint.}
- name: MaskworkRouterCollapsed
  interval: 1m
  input_series:
  - {series: 'maskwork_experts_starved{run="sick",layer="blocks.0"}', values: 0.125x45}
  - {series: 'maskwork_experts_starved{run="sick",layer="blocks.1"}', values: 0x10 0.5x35}
  - {series: 'maskwork_experts_starved{run="well",layer="blocks.1"}', values: 0x30 0.5x5 0x10}
  alert_rule_test:
  - eval_time: 20m
    alertname: MaskworkRouterCollapsed
    exp_alerts: []
  - eval_time: 40m
    alertname: MaskworkRouterCollapsed
    exp_alerts:
    - exp_labels: {run: sick, layer: blocks.1, severity: warning}
      exp_annotations: {summary: 'In blocks.1 of sick, many experts get almost no tokens.'}
- name: MaskworkDataStarved
  interval: 1m
  input_series:
  - {series: 'maskwork_phase_seconds_total{run="sick",rank="0",instance="sick:0",phase="data"}', values: 0+1x45}
  - {series: 'maskwork_phase_seconds_total{run="sick",rank="1",instance="sick:1",phase="data"}', values: 0+20x45}
  alert_rule_test:
  - eval_time: 3m
    alertname: MaskworkDataStarved
    exp_alerts: []
  - eval_time: 40m
    alertname: MaskworkDataStarved
    exp_alerts:
    - exp_labels: {run: sick, rank: '1', severity: warning}
      exp_annotations: {summary: Rank 1 of sick is waiting for data.}
- name: MaskworkRankLost
  interval: 1m
  input_series:
  - {series: 'up{run="sick",rank="0",instance="sick:0",job="maskwork"}', values: 1x45}
  - {series: 'up{run="sick",rank="1",instance="sick:1",job="maskwork"}', values: 1x20 0x25}
  alert_rule_test:
  - eval_time: 3m
    alertname: MaskworkRankLost
    exp_alerts: []
  - eval_time: 40m
    alertname: MaskworkRankLost
    exp_alerts:
    - exp_labels: {run: sick, rank: '1', severity: page}
      exp_annotations: {summary: Rank 1 of sick does not answer.}
- name: MaskworkUploadBehind
  interval: 1m
  input_series:
  - {series: 'maskwork_upload_lag_seconds{run="sick",rank="0",instance="sick:0"}', values: 0+60x45}
  - {series: 'maskwork_upload_lag_seconds{run="well",rank="0",instance="well:0"}', values: 0+60x9 0+60x9 0+60x9 0+60x14}
  - {series: 'maskwork_upload_lag_seconds{run="mended",rank="0",instance="mended:0"}', values: 0+60x30 0x14}
  alert_rule_test:
  - eval_time: 14m
    alertname: MaskworkUploadBehind
    exp_alerts: []
  - eval_time: 40m
    alertname: MaskworkUploadBehind
    exp_alerts:
    - exp_labels: {run: sick, severity: page}
      exp_annotations: {summary: The checkpoints of sick do not reach the object store.}
