# Recording and alert rules for the metrics of `gputrace daemon`.
groups:
  - name: gputrace
    rules:
      - record: gpu:gputrace_device_memory_usable_bytes:total
        expr: gputrace_device_memory_total_bytes - gputrace_device_memory_reserved_bytes
      - record: gpu:gputrace_device_memory_used:ratio
        expr: gputrace_device_memory_used_bytes / gpu:gputrace_device_memory_usable_bytes:total

      # The driver's figure misses spikes, and the other two leave out contexts. Each is a lower
      # bound on what a workload held, so the largest is the best.
      - record: workload_gpu:gputrace_held_bytes:peak
        expr: max without () ({__name__=~"gputrace_(gpu_process|gpu_allocations|torch_reserved)_peak_bytes"})
      - record: workload_gpu:gputrace_held_bytes:window_max
        expr: max without () ({__name__=~"gputrace_(gpu_process|gpu_allocations|torch_reserved)_window_max_bytes"})
      - record: workload_gpu:gputrace_held:peak_ratio
        expr: >
          workload_gpu:gputrace_held_bytes:peak
          / on (job, instance, uuid) group_left () gpu:gputrace_device_memory_usable_bytes:total

      # PyTorch's cache hides growth until it is used up, so tensors are taken where they are known.
      - record: workload_gpu:gputrace_live_bytes:now
        expr: gputrace_torch_allocated_bytes or gputrace_gpu_allocations_bytes or gputrace_gpu_process_bytes
      - record: workload_gpu:gputrace_live_bytes:window_max
        expr: >
          gputrace_torch_allocated_window_max_bytes
          or gputrace_gpu_allocations_window_max_bytes
          or gputrace_gpu_process_window_max_bytes

      # `increase` alone misses a workload that failed before its first scrape.
      - record: workload:gputrace_failed_allocations:increase10m
        expr: >
          (gputrace_failed_allocations_total unless gputrace_failed_allocations_total offset 10m)
          or increase(gputrace_failed_allocations_total[10m])
      - record: workload:gputrace_oom_kills:increase10m
        expr: >
          (gputrace_oom_kills_total unless gputrace_oom_kills_total offset 10m)
          or increase(gputrace_oom_kills_total[10m])

      - alert: GpuNearCapacity
        expr: gpu:gputrace_device_memory_used:ratio > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.instance }} is {{ $value | humanizePercentage }} full.

      # With no `for`, since one spike is enough to end a job.
      - alert: GpuWorkloadNearCapacity
        expr: >
          workload_gpu:gputrace_held_bytes:window_max
          / on (job, instance, uuid) group_left () gpu:gputrace_device_memory_usable_bytes:total > 0.95
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.kind }} {{ or $labels.pod $labels.workload }} reached {{ $value | humanizePercentage }} of GPU {{ $labels.gpu }}.'

      - alert: GpuWorkloadFragmented
        expr: workload:gputrace_failed_allocations:increase10m{cause="fragmentation"} > 0
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.kind }} {{ or $labels.pod $labels.workload }} was refused memory that was free only in pieces.'
          remedy: Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.

      - alert: GpuWorkloadOutOfMemory
        expr: workload:gputrace_failed_allocations:increase10m{cause!="fragmentation"} > 0
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.kind }} {{ or $labels.pod $labels.workload }} ran out of GPU memory ({{ $labels.cause }}).'

      - alert: GpuWorkloadKilled
        expr: workload:gputrace_oom_kills:increase10m > 0
        labels: {severity: warning}
        annotations:
          summary: The kernel killed a process of {{ $labels.kind }} {{ or $labels.pod $labels.workload }} for want of host memory.

      # Floor and ceiling must rise together: one step up, or a larger batch, moves one at a time.
      - alert: GpuWorkloadLeaking
        expr: >
          min_over_time(workload_gpu:gputrace_live_bytes:now[20m])
          - min_over_time(workload_gpu:gputrace_live_bytes:now[20m] offset 20m) > 64 * 2^20
          and max_over_time(workload_gpu:gputrace_live_bytes:window_max[20m])
          - max_over_time(workload_gpu:gputrace_live_bytes:window_max[20m] offset 20m) > 64 * 2^20
        for: 40m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.kind }} {{ or $labels.pod $labels.workload }} grows by {{ $value | humanize1024 }}B every 20 minutes on GPU {{ $labels.gpu }}.'

      # Only a peak that was traced from the start is a reason to give a job less.
      - alert: GpuWorkloadOverProvisioned
        expr: >
          workload_gpu:gputrace_held:peak_ratio < 0.25
          and gputrace_gpu_allocations_peak_bytes
          and ignoring (gpu, uuid) gputrace_workload_partial == 0
          and ignoring (gpu, uuid) gputrace_workload_running == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: '{{ $labels.kind }} {{ or $labels.pod $labels.workload }} never held more than {{ $value | humanizePercentage }} of GPU {{ $labels.gpu }}.'

      - alert: GputraceDown
        expr: up{job="gputrace"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The daemon on {{ $labels.instance }} does not answer.

      - alert: GputraceLosingEvents
        expr: increase(gputrace_lost_events_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The daemon on {{ $labels.instance }} lost events, so its peaks may be too low.
