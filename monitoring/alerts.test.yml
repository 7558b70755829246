# promtool test rules monitoring/alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: a restart is no outage, but ten minutes are
    interval: 1m
    input_series:
      - series: 'up{job="dispatch"}'
        values: 1 0 0 1 1 0x10
    alert_rule_test:
      - {alertname: DispatchDown, eval_time: 2m, exp_alerts: []}
      - alertname: DispatchDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: dispatch}
            exp_annotations:
              summary: dispatch cannot be scraped. If it is down, nothing starts and idle VMs stay.

  - name: the queue cannot be read
    interval: 1m
    input_series:
      - series: 'dispatch_view_stale{source="queue"}'
        values: 1x10
      - series: 'dispatch_view_stale{source="cloud"}'
        values: 0x10
    alert_rule_test:
      - {alertname: DispatchViewStale, eval_time: 4m, exp_alerts: []}
      - alertname: DispatchViewStale
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, source: queue}
            exp_annotations:
              summary: What the service knows of the queue cannot be trusted. See /_health/ping.

  - name: nothing runs or starts, for want of quota
    interval: 1m
    input_series:
      - series: 'arvados_dispatchcloud_containers_longest_wait_time_seconds'
        values: 0+60x90
      - series: 'arvados_dispatchcloud_containers_time_from_queue_to_crunch_run_seconds_count'
        values: 7x90
      - series: 'arvados_dispatchcloud_containers_not_allocated_over_quota'
        values: 5x90
      - series: 'arvados_dispatchcloud_containers_running'
        values: 0x90
    alert_rule_test:
      - {alertname: DispatchQueueStuck, eval_time: 30m, exp_alerts: []}
      - alertname: DispatchQueueStuck
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Containers wait, and none has started for 30 minutes. The dashboard says why.

  - name: a long queue that moves is not stuck
    interval: 1m
    input_series:
      - series: 'arvados_dispatchcloud_containers_longest_wait_time_seconds'
        values: 0+60x90
      - series: 'arvados_dispatchcloud_containers_time_from_queue_to_crunch_run_seconds_count'
        values: 0+1x90
      - series: 'arvados_dispatchcloud_containers_not_allocated_over_quota'
        values: 0x90
      - series: 'arvados_dispatchcloud_containers_running'
        values: 3x90
    alert_rule_test:
      - {alertname: DispatchQueueStuck, eval_time: 90m, exp_alerts: []}

  - name: nor is a full pool of long containers
    interval: 1m
    input_series:
      - series: 'arvados_dispatchcloud_containers_longest_wait_time_seconds'
        values: 0+60x90
      - series: 'arvados_dispatchcloud_containers_time_from_queue_to_crunch_run_seconds_count'
        values: 7x90
      - series: 'arvados_dispatchcloud_containers_not_allocated_over_quota'
        values: 5x90
      - series: 'arvados_dispatchcloud_containers_running'
        values: 3x90
    alert_rule_test:
      - {alertname: DispatchQueueStuck, eval_time: 90m, exp_alerts: []}

  - name: every boot fails
    interval: 1m
    input_series:
      - series: 'arvados_dispatchcloud_boot_outcomes{outcome="failure"}'
        values: 0x19 1x19 2x19 3x19
      - series: 'arvados_dispatchcloud_boot_outcomes{outcome="success"}'
        values: 0x80
    alert_rule_test:
      - {alertname: DispatchBootsFailing, eval_time: 30m, exp_alerts: []}
      - alertname: DispatchBootsFailing
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, outcome: failure}
            exp_annotations:
              summary: Over a fifth of the last hour's boots failed. Check the image and the network.

  - name: a few failures among many boots
    interval: 1m
    input_series:
      - series: 'arvados_dispatchcloud_boot_outcomes{outcome="failure"}'
        values: 0x19 1x19 2x19 3x19
      - series: 'arvados_dispatchcloud_boot_outcomes{outcome="success"}'
        values: 0+1x80
    alert_rule_test:
      - {alertname: DispatchBootsFailing, eval_time: 65m, exp_alerts: []}

  - name: an image with no engine
    interval: 1m
    input_series:
      - series: 'dispatch_instance_type_unavailable{instance_type="a", cause="failing", reason="no docker"}'
        values: 1x20
      - series: 'dispatch_instance_type_unavailable{instance_type="b", cause="capacity", reason="none"}'
        values: 1x20
      - series: 'dispatch_instance_type_unavailable{instance_type="c"}'
        values: 0x20
    alert_rule_test:
      - {alertname: DispatchInstanceTypeFailing, eval_time: 14m, exp_alerts: []}
      - alertname: DispatchInstanceTypeFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance_type: a, cause: failing, reason: no docker}
            exp_annotations:
              summary: 'No a has worked for 15 minutes: no docker'

  - name: an hour at quota
    interval: 1m
    input_series:
      - series: 'dispatch_containers_waiting{reason="quota"}'
        values: 12x70
      - series: 'dispatch_containers_waiting{reason="booting"}'
        values: 3x70
    alert_rule_test:
      - {alertname: DispatchAtQuota, eval_time: 59m, exp_alerts: []}
      - alertname: DispatchAtQuota
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: warning, reason: quota}
            exp_annotations:
              summary: 12 containers wait on MaxInstances, MaxPricePerHour or the cloud's quota.

  - name: destroys keep failing
    interval: 1m
    input_series:
      - series: 'arvados_dispatchcloud_driver_operations{operation="Destroy", error="1"}'
        values: 0+1x40
      - series: 'arvados_dispatchcloud_driver_operations{operation="Destroy", error="0"}'
        values: 4x40
    alert_rule_test:
      - {alertname: DispatchDestroysFailing, eval_time: 10m, exp_alerts: []}
      - alertname: DispatchDestroysFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, operation: Destroy, error: "1"}
            exp_annotations:
              summary: The cloud refuses to destroy VMs, which are still billed.

  - name: destroys that work on a later try
    interval: 1m
    input_series:
      - series: 'arvados_dispatchcloud_driver_operations{operation="Destroy", error="1"}'
        values: 0+1x40
      - series: 'arvados_dispatchcloud_driver_operations{operation="Destroy", error="0"}'
        values: 0+1x40
    alert_rule_test:
      - {alertname: DispatchDestroysFailing, eval_time: 30m, exp_alerts: []}

  - name: a daemon restarts, and later stays down
    interval: 1m
    input_series:
      - series: 'dispatch_daemons_down{daemon="logs"}'
        values: 1 1 0 2x15
    alert_rule_test:
      - {alertname: DispatchDaemonDown, eval_time: 11m, exp_alerts: []}
      - alertname: DispatchDaemonDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, daemon: logs}
            exp_annotations:
              summary: Daemon logs is not ready on 2 VMs, which take no work.

  - name: an update is halted
    interval: 1m
    input_series:
      - series: 'dispatch_daemon_update_halted{daemon="logs"}'
        values: 0 0 1
    alert_rule_test:
      - {alertname: DispatchDaemonUpdateHalted, eval_time: 1m, exp_alerts: []}
      - alertname: DispatchDaemonUpdateHalted
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, daemon: logs}
            exp_annotations:
              summary: The new version of daemon logs failed, and the old one runs.

  - name: a service loses a replica for good, after a deploy that failed
    interval: 1m
    input_series:
      - series: 'dispatch_service_replicas_wanted{service="web"}'
        values: 3x30
      - series: 'dispatch_service_replicas_ready{service="web"}'
        values: 3x4 2x25
      - series: 'dispatch_service_deploy_undone{service="web"}'
        values: 0 0 1
    alert_rule_test:
      - {alertname: DispatchServiceDeployUndone, eval_time: 1m, exp_alerts: []}
      - alertname: DispatchServiceDeployUndone
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, service: web}
            exp_annotations:
              summary: The latest version of service web failed, and was undone.
      - {alertname: DispatchServiceDegraded, eval_time: 14m, exp_alerts: []}
      - alertname: DispatchServiceDegraded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, service: web}
            exp_annotations:
              summary: Service web lacks replicas, with 2 ready.

  - name: spending doubles after a restart
    interval: 1m
    input_series:
      - series: 'dispatch_spent_dollars_total'
        values: 0+1x60 2+2x60
    alert_rule_test:
      - {alertname: DispatchSpendHigh, eval_time: 70m, exp_alerts: []}
      - alertname: DispatchSpendHigh
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The pool cost $120 in the last hour.

  - name: a team goes through its budget
    interval: 1m
    input_series:
      - series: 'dispatch_budget_used_ratio{team="lab"}'
        values: 0.5 0.9 1
    alert_rule_test:
      - {alertname: DispatchBudgetNearlySpent, eval_time: 0m, exp_alerts: []}
      - {alertname: DispatchBudgetSpent, eval_time: 1m, exp_alerts: []}
      - alertname: DispatchBudgetNearlySpent
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, team: lab}
            exp_annotations:
              summary: 90% of a budget is spent. See dispatch budget.
      - alertname: DispatchBudgetSpent
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, team: lab}
            exp_annotations:
              summary: A budget is spent, so its containers wait. See dispatch budget.
