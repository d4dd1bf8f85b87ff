# Prometheus rules for Sluice. They assume nothing about the scrape job's name.
groups:
  - name: sluice
    rules:
      - alert: SluiceDown
        expr: up == 0 and on (job, instance) max_over_time(sluice_build_info[1d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Sluice on {{ $labels.instance }} does not answer.
          description: The node's rules stay in force, but follow no change. Read the pod's log.

      - alert: SluiceRulesStale
        expr: sluice_oldest_pending_change_seconds > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has not written an {{ $labels.ip_family }} change for {{ $value | humanizeDuration }}."
          description: Traffic may go to endpoints that are gone. `sluice status` shows what is in the way.

      - alert: SluiceAPIUnreachable
        expr: sluice_api_last_contact_age_seconds > 300
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has not heard from the API server for {{ $value | humanizeDuration }}."
          description: Its rules stay as they were, and its health checks still pass. `sluice status` shows the error.

      - alert: SluiceNodeMissing
        expr: sluice_node_missing == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No Node has the name that {{ $labels.instance }} goes by.
          description: Services with a Local traffic policy drop their traffic there. Run `sluice doctor node-name`.

      - alert: SluiceWritesFailing
        expr: sum by (job, instance, cause) (increase(sluice_restore_failures_total{cause!="lock"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Writes keep failing on {{ $labels.instance }} (cause {{ $labels.cause }}).
          description: The log quotes the error and the rule.

      - alert: SluiceLockHeld
        expr: sluice_lock_waiting_seconds > 30
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has waited {{ $value | humanizeDuration }} for the xtables lock."
          description: No rule can change meanwhile. `sluice doctor xtables-lock` names the holder.

      - alert: SluiceServiceQuarantined
        expr: count by (job, service) (count by (job, instance, service) (sluice_quarantined_service))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The kernel rejects the rules of {{ $labels.service }} on {{ $value }} node(s).
          description: It keeps its last good rules and gains no endpoints. `sluice status` shows the error.

      - alert: SluiceEndpointsEjected
        expr: count by (job) (sluice_ejected_endpoints > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Listed endpoints fail their clients or probes on {{ $value }} node(s).
          description: "`sluice status` names them. For the kubernetes Service, run `sluice doctor apiserver-reachable`."

      - alert: SluiceNodeUnreachable
        expr: count by (job, endpoint_node) (sluice_unreachable_endpoints{endpoint_node!=""} > 0) > 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes cannot reach pods of {{ $labels.endpoint_node }}."
          description: The API still calls them ready, so check that node's pod network. `kubectl sluice nodes` says more.

      - alert: SluiceAddressConflict
        expr: max by (job) (sluice_conflicts) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Several Services claim the same address and port in {{ $value }} case(s).
          description: Only one of them gets the traffic. `sluice status` names them.

      - alert: SluiceRulesKeepChanging
        expr: max by (job, instance) (increase(sluice_repairs_total[30m])) > 3
        labels: {severity: warning}
        annotations:
          summary: Another program keeps changing the rules on {{ $labels.instance }}.
          description: Connections fail until each repair. `sluice status` lists what was changed, and when.

      - alert: SluiceNodePortsBypassed
        expr: increase(sluice_nodeport_hits_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: NodePort traffic keeps passing the rules on {{ $labels.instance }}.
          description: A rule of another program comes first, or exempts it from tracking. `sluice status` names the ports.

      - alert: SluiceNodePortBusy
        expr: sluice_nodeports_busy > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot bind {{ $value }} NodePort(s)."
          description: The Services work, but hide another program's port. Run `sluice doctor nodeport-conflicts`.

      - alert: SluiceLeftoverRules
        expr: sluice_leftover_rulesets > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has Service rules that nobody updates."
          description: They can send traffic to endpoints that are gone. Run `sluice doctor leftover-rules`.

      - alert: SluiceKernelFeatureMissing
        expr: sluice_degraded_features > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: The rules on {{ $labels.instance }} do without a kernel feature.
          description: "`sluice doctor kernel-matches` says which, and what is lost."
