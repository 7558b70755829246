# Alert rules for dispatch. See docs/monitoring.md.
groups:
  - name: dispatch
    rules:
      - alert: DispatchDown
        expr: up{job="dispatch"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: dispatch cannot be scraped. If it is down, nothing starts and idle VMs stay.

      - alert: DispatchViewStale
        expr: dispatch_view_stale == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: What the service knows of the {{ $labels.source }} cannot be trusted. See /_health/ping.

      # A full pool of long containers is not stuck: DispatchAtQuota covers that.
      - alert: DispatchQueueStuck
        expr: |
          arvados_dispatchcloud_containers_longest_wait_time_seconds > 1800
          and increase(arvados_dispatchcloud_containers_time_from_queue_to_crunch_run_seconds_count[30m]) == 0
          unless (
            arvados_dispatchcloud_containers_not_allocated_over_quota > 0
            and arvados_dispatchcloud_containers_running > 0
          )
          unless ignoring(reason) dispatch_containers_waiting{reason="budget"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Containers wait, and none has started for 30 minutes. The dashboard says why.

      - alert: DispatchBootsFailing
        expr: |
          increase(arvados_dispatchcloud_boot_outcomes{outcome="failure"}[1h]) >= 2
          and ignoring(outcome)
          increase(arvados_dispatchcloud_boot_outcomes{outcome="failure"}[1h])
            > ignoring(outcome) increase(arvados_dispatchcloud_boot_outcomes{outcome="success"}[1h]) / 4
        labels: {severity: warning}
        annotations:
          summary: Over a fifth of the last hour's boots failed. Check the image and the network.

      - alert: DispatchInstanceTypeFailing
        expr: dispatch_instance_type_unavailable{cause=~"failing|"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'No {{ $labels.instance_type }} has worked for 15 minutes: {{ $labels.reason }}'

      - alert: DispatchAtQuota
        expr: dispatch_containers_waiting{reason="quota"} > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} containers wait on MaxInstances, MaxPricePerHour or the cloud's quota."

      - alert: DispatchDestroysFailing
        expr: |
          increase(arvados_dispatchcloud_driver_operations{operation="Destroy", error="1"}[15m]) > 0
          and ignoring(error)
          increase(arvados_dispatchcloud_driver_operations{operation="Destroy", error="0"}[15m]) == 0
        for: 20m
        labels: {severity: critical}
        annotations:
          summary: The cloud refuses to destroy VMs, which are still billed.

      - alert: DispatchDaemonDown
        expr: dispatch_daemons_down > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Daemon {{ $labels.daemon }} is not ready on {{ $value }} VMs, which take no work.

      - alert: DispatchDaemonUpdateHalted
        expr: dispatch_daemon_update_halted == 1
        labels: {severity: warning}
        annotations:
          summary: The new version of daemon {{ $labels.daemon }} failed, and the old one runs.

      - alert: DispatchServiceDegraded
        expr: dispatch_service_replicas_ready < dispatch_service_replicas_wanted
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Service {{ $labels.service }} lacks replicas, with {{ $value }} ready.

      - alert: DispatchServiceDeployUndone
        expr: dispatch_service_deploy_undone == 1
        labels: {severity: warning}
        annotations:
          summary: The latest version of service {{ $labels.service }} failed, and was undone.

      # Set the dollars to suit your budget.
      - alert: DispatchSpendHigh
        expr: increase(dispatch_spent_dollars_total[1h]) > 100
        labels: {severity: warning}
        annotations:
          summary: The pool cost ${{ $value | printf "%.0f" }} in the last hour.

      - alert: DispatchBudgetNearlySpent
        expr: 0.8 <= dispatch_budget_used_ratio < 1
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of a budget is spent. See dispatch budget.'

      - alert: DispatchBudgetSpent
        expr: dispatch_budget_used_ratio >= 1
        labels: {severity: warning}
        annotations:
          summary: A budget is spent, so its containers wait. See dispatch budget.
