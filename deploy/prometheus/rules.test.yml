# Shows each alert firing, and quiet in the cases most like it: `promtool test rules rules.test.yml`.
rule_files: [rules.yml]
tests:
  - name: a device that stays full
    interval: 1m
    input_series:
      - {series: 'gputrace_device_memory_total_bytes{instance="a",gpu="0"}', values: 110x20}
      - {series: 'gputrace_device_memory_reserved_bytes{instance="a",gpu="0"}', values: 10x20}
      - {series: 'gputrace_device_memory_used_bytes{instance="a",gpu="0"}', values: 94x4 97x15}
    alert_rule_test:
      - {alertname: GpuNearCapacity, eval_time: 14m}
      - alertname: GpuNearCapacity
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, gpu: 0}
            exp_annotations: {summary: GPU 0 of a is 97% full.}

  - name: a spike that the driver's figure missed, on the smaller of two hosts' devices
    interval: 1m
    input_series:
      - {series: 'gputrace_device_memory_total_bytes{instance="a",uuid="u"}', values: 110x3}
      - {series: 'gputrace_device_memory_reserved_bytes{instance="a",uuid="u"}', values: 10x3}
      - {series: 'gputrace_device_memory_total_bytes{instance="b",uuid="v"}', values: 210x3}
      - {series: 'gputrace_device_memory_reserved_bytes{instance="b",uuid="v"}', values: 10x3}
      - {series: 'gputrace_gpu_process_window_max_bytes{instance="a",uuid="u",gpu="0",kind="slurm",workload="7"}', values: 50x3}
      - {series: 'gputrace_gpu_allocations_window_max_bytes{instance="a",uuid="u",gpu="0",kind="slurm",workload="7"}', values: 40 98 40}
      - {series: 'gputrace_gpu_allocations_window_max_bytes{instance="b",uuid="v",gpu="0",kind="slurm",workload="7"}', values: 40 98 40}
    alert_rule_test:
      - alertname: GpuWorkloadNearCapacity
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, uuid: u, gpu: 0, kind: slurm, workload: 7}
            exp_annotations: {summary: slurm 7 reached 98% of GPU 0.}
      - {alertname: GpuWorkloadNearCapacity, eval_time: 2m}

  - name: failures before the first scrape and after it
    interval: 1m
    input_series:
      - {series: 'gputrace_failed_allocations_total{kind="kubernetes",workload="ab",pod="trainer",cause="fragmentation"}', values: 1x40}
      - {series: 'gputrace_failed_allocations_total{kind="slurm",workload="7",cause="fragmentation"}', values: 0x40}
      - {series: 'gputrace_failed_allocations_total{kind="slurm",workload="7",cause="neighbour"}', values: 0x19 1x20}
      - {series: 'gputrace_oom_kills_total{kind="slurm",workload="7"}', values: 0x19 1x20}
    alert_rule_test:
      - alertname: GpuWorkloadFragmented
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, kind: kubernetes, workload: ab, pod: trainer, cause: fragmentation}
            exp_annotations:
              summary: kubernetes trainer was refused memory that was free only in pieces.
              remedy: Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.
      - {alertname: GpuWorkloadOutOfMemory, eval_time: 1m}
      - {alertname: GpuWorkloadKilled, eval_time: 1m}
      - {alertname: GpuWorkloadFragmented, eval_time: 21m}
      - alertname: GpuWorkloadOutOfMemory
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, kind: slurm, workload: 7, cause: neighbour}
            exp_annotations: {summary: slurm 7 ran out of GPU memory (neighbour).}
      - alertname: GpuWorkloadKilled
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, kind: slurm, workload: 7}
            exp_annotations: {summary: The kernel killed a process of slurm 7 for want of host memory.}
      - {alertname: GpuWorkloadOutOfMemory, eval_time: 35m}

  - name: tensors that grow by 8 MiB a minute in a steady cache, beside one step up and growing batches
    interval: 1m
    input_series:
      - {series: 'gputrace_torch_allocated_bytes{kind="slurm",workload="leak",gpu="0"}', values: 0+8388608x120}
      - {series: 'gputrace_torch_allocated_window_max_bytes{kind="slurm",workload="leak",gpu="0"}', values: 1e9+8388608x120}
      - {series: 'gputrace_gpu_allocations_bytes{kind="slurm",workload="leak",gpu="0"}', values: 4e9x120}
      - {series: 'gputrace_gpu_allocations_window_max_bytes{kind="slurm",workload="leak",gpu="0"}', values: 4e9x120}
      - {series: 'gputrace_gpu_allocations_bytes{workload="step"}', values: 0 1e9x38 4e9x80}
      - {series: 'gputrace_gpu_allocations_window_max_bytes{workload="step"}', values: 0 1e9x38 4e9x80}
      - {series: 'gputrace_gpu_allocations_bytes{workload="batches"}', values: 1e9x120}
      - {series: 'gputrace_gpu_allocations_window_max_bytes{workload="batches"}', values: 1e9+8388608x120}
    alert_rule_test:
      - {alertname: GpuWorkloadLeaking, eval_time: 60m}
      - alertname: GpuWorkloadLeaking
        eval_time: 75m
        exp_alerts:
          - exp_labels: {severity: warning, kind: slurm, workload: leak, gpu: 0}
            exp_annotations: {summary: slurm leak grows by 160MiB every 20 minutes on GPU 0.}

  - name: a small job, beside one that spiked, one found running, one only sampled and one finished
    interval: 5m
    input_series:
      - {series: 'gputrace_device_memory_total_bytes{uuid="u"}', values: 110x13}
      - {series: 'gputrace_device_memory_reserved_bytes{uuid="u"}', values: 10x13}
      - {series: 'gputrace_gpu_allocations_peak_bytes{uuid="u",gpu="0",kind="slurm",workload="small"}', values: 10x13}
      - {series: 'gputrace_gpu_process_peak_bytes{uuid="u",gpu="0",kind="slurm",workload="small"}', values: 12x13}
      - {series: 'gputrace_workload_partial{kind="slurm",workload="small"}', values: 0x13}
      - {series: 'gputrace_workload_running{kind="slurm",workload="small"}', values: 1x13}
      - {series: 'gputrace_gpu_allocations_peak_bytes{uuid="u",workload="spiked"}', values: 60x13}
      - {series: 'gputrace_gpu_process_peak_bytes{uuid="u",workload="spiked"}', values: 12x13}
      - {series: 'gputrace_workload_partial{workload="spiked"}', values: 0x13}
      - {series: 'gputrace_workload_running{workload="spiked"}', values: 1x13}
      - {series: 'gputrace_gpu_allocations_peak_bytes{uuid="u",workload="found"}', values: 10x13}
      - {series: 'gputrace_workload_partial{workload="found"}', values: 1x13}
      - {series: 'gputrace_workload_running{workload="found"}', values: 1x13}
      - {series: 'gputrace_gpu_process_peak_bytes{uuid="u",workload="sampled"}', values: 10x13}
      - {series: 'gputrace_workload_partial{workload="sampled"}', values: 0x13}
      - {series: 'gputrace_workload_running{workload="sampled"}', values: 1x13}
      - {series: 'gputrace_gpu_allocations_peak_bytes{uuid="u",workload="finished"}', values: 10x13}
      - {series: 'gputrace_workload_partial{workload="finished"}', values: 0x13}
      - {series: 'gputrace_workload_running{workload="finished"}', values: 1x11 0 0}
    alert_rule_test:
      - {alertname: GpuWorkloadOverProvisioned, eval_time: 59m}
      - alertname: GpuWorkloadOverProvisioned
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: info, kind: slurm, workload: small, uuid: u, gpu: 0}
            exp_annotations: {summary: slurm small never held more than 12% of GPU 0.}

  - name: a daemon that is down, and one that loses events
    interval: 1m
    input_series:
      - {series: 'up{job="gputrace",instance="a"}', values: 0x9}
      - {series: 'up{job="gputrace",instance="b"}', values: 1x9}
      - {series: 'up{job="other",instance="a"}', values: 0x9}
      - {series: 'gputrace_lost_events_total{instance="b"}', values: 3x4 9x4}
    alert_rule_test:
      - {alertname: GputraceDown, eval_time: 4m}
      - alertname: GputraceDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: gputrace, instance: a}
            exp_annotations: {summary: The daemon on a does not answer.}
      - {alertname: GputraceLosingEvents, eval_time: 4m}
      - alertname: GputraceLosingEvents
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: b}
            exp_annotations: {summary: 'The daemon on b lost events, so its peaks may be too low.'}
