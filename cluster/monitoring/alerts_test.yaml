# Run with: promtool test rules alerts_test.yaml
# Each test has one moment at which its alert is silent, and one at which it fires.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: SluiceDown fires for a target that was Sluice, and not another that is down
    interval: 1m
    input_series:
      - {series: 'up{job="sluice", instance="a"}', values: 1x4 0x20}
      - {series: 'sluice_build_info{job="sluice", instance="a", version="v1"}', values: 1x4 stale}
      - {series: 'up{job="other", instance="a"}', values: 0x24}
    alert_rule_test:
      - {alertname: SluiceDown, eval_time: 9m}
      - alertname: SluiceDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: sluice, instance: a}
            exp_annotations:
              summary: Sluice on a does not answer.
              description: The node's rules stay in force, but follow no change. Read the pod's log.

  - name: SluiceRulesStale fires for a change that waits, and not a busy queue
    interval: 1m
    input_series:
      - {series: 'sluice_oldest_pending_change_seconds{job="sluice", instance="a", ip_family="IPv4"}', values: 0+60x10}
      - {series: 'sluice_oldest_pending_change_seconds{job="sluice", instance="a", ip_family="IPv6"}', values: 5x10}
    alert_rule_test:
      - {alertname: SluiceRulesStale, eval_time: 3m}
      - alertname: SluiceRulesStale
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: sluice, instance: a, ip_family: IPv4}
            exp_annotations:
              summary: a has not written an IPv4 change for 5m 0s.
              description: Traffic may go to endpoints that are gone. `sluice status` shows what is in the way.

  - name: SluiceAPIUnreachable fires for an outage, and not an idle cluster
    interval: 1m
    input_series:
      - {series: 'sluice_api_last_contact_age_seconds{job="sluice", instance="a"}', values: 0+60x10}
      - {series: 'sluice_api_last_contact_age_seconds{job="sluice", instance="b"}', values: 90x10}
    alert_rule_test:
      - {alertname: SluiceAPIUnreachable, eval_time: 5m}
      - alertname: SluiceAPIUnreachable
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: sluice, instance: a}
            exp_annotations:
              summary: a has not heard from the API server for 8m 0s.
              description: Its rules stay as they were, and its health checks still pass. `sluice status` shows the error.

  - name: SluiceNodeMissing fires for a wrong name, and not a node that is joining
    interval: 1m
    input_series:
      - {series: 'sluice_node_missing{job="sluice", instance="a"}', values: 1x15}
      - {series: 'sluice_node_missing{job="sluice", instance="b"}', values: 1x3 0x12}
    alert_rule_test:
      - {alertname: SluiceNodeMissing, eval_time: 9m}
      - alertname: SluiceNodeMissing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, job: sluice, instance: a}
            exp_annotations:
              summary: No Node has the name that a goes by.
              description: Services with a Local traffic policy drop their traffic there. Run `sluice doctor node-name`.

  - name: SluiceWritesFailing fires for lasting failures, and neither one failure nor a busy lock
    interval: 1m
    input_series:
      - {series: 'sluice_restore_failures_total{job="sluice", instance="a", ip_family="IPv4", cause="system"}', values: 0+2x20}
      - {series: 'sluice_restore_failures_total{job="sluice", instance="a", ip_family="IPv4", cause="lock"}', values: 0+2x20}
      - {series: 'sluice_restore_failures_total{job="sluice", instance="b", ip_family="IPv4", cause="system"}', values: 0 1x19}
    alert_rule_test:
      - {alertname: SluiceWritesFailing, eval_time: 10m}
      - alertname: SluiceWritesFailing
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, job: sluice, instance: a, cause: system}
            exp_annotations:
              summary: Writes keep failing on a (cause system).
              description: The log quotes the error and the rule.

  - name: SluiceLockHeld fires for a long wait, and not short ones
    interval: 1m
    input_series:
      - {series: 'sluice_lock_waiting_seconds{job="sluice", instance="a"}', values: 0+60x5}
      - {series: 'sluice_lock_waiting_seconds{job="sluice", instance="b"}', values: 5x5}
    alert_rule_test:
      - {alertname: SluiceLockHeld, eval_time: 1m}
      - alertname: SluiceLockHeld
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: sluice, instance: a}
            exp_annotations:
              summary: a has waited 3m 0s for the xtables lock.
              description: No rule can change meanwhile. `sluice doctor xtables-lock` names the holder.

  - name: SluiceServiceQuarantined fires once for a Service, whatever the nodes and families
    interval: 1m
    input_series:
      - {series: 'sluice_quarantined_service{job="sluice", instance="a", ip_family="IPv4", service="shop/web"}', values: 1x10}
      - {series: 'sluice_quarantined_service{job="sluice", instance="a", ip_family="IPv6", service="shop/web"}', values: 1x10}
      - {series: 'sluice_quarantined_service{job="sluice", instance="b", ip_family="IPv4", service="shop/web"}', values: 1x10}
    alert_rule_test:
      - {alertname: SluiceServiceQuarantined, eval_time: 4m}
      - alertname: SluiceServiceQuarantined
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: sluice, service: shop/web}
            exp_annotations:
              summary: The kernel rejects the rules of shop/web on 2 node(s).
              description: It keeps its last good rules and gains no endpoints. `sluice status` shows the error.

  - name: SluiceEndpointsEjected fires for a dead endpoint, and not an API server's restart
    interval: 1m
    input_series:
      - {series: 'sluice_ejected_endpoints{job="sluice", instance="a"}', values: 6x20}
      - {series: 'sluice_ejected_endpoints{job="sluice", instance="b"}', values: 1x2 0x18}
    alert_rule_test:
      - {alertname: SluiceEndpointsEjected, eval_time: 14m}
      - alertname: SluiceEndpointsEjected
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: sluice}
            exp_annotations:
              summary: Listed endpoints fail their clients or probes on 1 node(s).
              description: "`sluice status` names them. For the kubernetes Service, run `sluice doctor apiserver-reachable`."

  - name: SluiceNodeUnreachable fires for a node that several cannot reach, and not for one that the API soon drops
    interval: 1m
    input_series:
      - {series: 'sluice_unreachable_endpoints{job="sluice", instance="a", endpoint_node="cut-off"}', values: 3x9}
      - {series: 'sluice_unreachable_endpoints{job="sluice", instance="b", endpoint_node="cut-off"}', values: 1x9}
      - {series: 'sluice_unreachable_endpoints{job="sluice", instance="a", endpoint_node="dead"}', values: 3 stale}
      - {series: 'sluice_unreachable_endpoints{job="sluice", instance="b", endpoint_node="dead"}', values: 3 stale}
      - {series: 'sluice_unreachable_endpoints{job="sluice", instance="a", endpoint_node="seen-by-one"}', values: 3x9}
    alert_rule_test:
      - {alertname: SluiceNodeUnreachable, eval_time: 1m}
      - alertname: SluiceNodeUnreachable
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: sluice, endpoint_node: cut-off}
            exp_annotations:
              summary: 2 nodes cannot reach pods of cut-off.
              description: The API still calls them ready, so check that node's pod network. `kubectl sluice nodes` says more.

  - name: SluiceAddressConflict fires once for the cluster
    interval: 1m
    input_series:
      - {series: 'sluice_conflicts{job="sluice", instance="a"}', values: 0x4 2x20}
      - {series: 'sluice_conflicts{job="sluice", instance="b"}', values: 0x4 2x20}
    alert_rule_test:
      - {alertname: SluiceAddressConflict, eval_time: 19m}
      - alertname: SluiceAddressConflict
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, job: sluice}
            exp_annotations:
              summary: Several Services claim the same address and port in 2 case(s).
              description: Only one of them gets the traffic. `sluice status` names them.

  - name: SluiceRulesKeepChanging fires for repeated repairs, and not one firewall reload
    interval: 1m
    input_series:
      - {series: 'sluice_repairs_total{job="sluice", instance="a", ip_family="IPv4"}', values: 0x30 1+1x10}
      - {series: 'sluice_repairs_total{job="sluice", instance="b", ip_family="IPv4"}', values: 0x30 2x10}
    alert_rule_test:
      - {alertname: SluiceRulesKeepChanging, eval_time: 32m}
      - alertname: SluiceRulesKeepChanging
        eval_time: 36m
        exp_alerts:
          - exp_labels: {severity: warning, job: sluice, instance: a}
            exp_annotations:
              summary: Another program keeps changing the rules on a.
              description: Connections fail until each repair. `sluice status` lists what was changed, and when.

  - name: SluiceNodePortsBypassed fires for steady hits, and not the burst after a flush
    interval: 1m
    input_series:
      - {series: 'sluice_nodeport_hits_total{job="sluice", instance="a"}', values: 0+1x20}
      - {series: 'sluice_nodeport_hits_total{job="sluice", instance="b"}', values: 0 500x19}
    alert_rule_test:
      - {alertname: SluiceNodePortsBypassed, eval_time: 10m}
      - alertname: SluiceNodePortsBypassed
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, job: sluice, instance: a}
            exp_annotations:
              summary: NodePort traffic keeps passing the rules on a.
              description: A rule of another program comes first, or exempts it from tracking. `sluice status` names the ports.

  - name: SluiceNodePortBusy fires for a port that stays busy
    interval: 1m
    input_series:
      - {series: 'sluice_nodeports_busy{job="sluice", instance="a"}', values: 2x20}
      - {series: 'sluice_nodeports_busy{job="sluice", instance="b"}', values: 1 0x19}
    alert_rule_test:
      - {alertname: SluiceNodePortBusy, eval_time: 14m}
      - alertname: SluiceNodePortBusy
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: sluice, instance: a}
            exp_annotations:
              summary: a cannot bind 2 NodePort(s).
              description: The Services work, but hide another program's port. Run `sluice doctor nodeport-conflicts`.

  - name: SluiceLeftoverRules fires only where there are some
    interval: 1m
    input_series:
      - {series: 'sluice_leftover_rulesets{job="sluice", instance="a"}', values: 1x20}
      - {series: 'sluice_leftover_rulesets{job="sluice", instance="b"}', values: 0x20}
    alert_rule_test:
      - {alertname: SluiceLeftoverRules, eval_time: 14m}
      - alertname: SluiceLeftoverRules
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: sluice, instance: a}
            exp_annotations:
              summary: a has Service rules that nobody updates.
              description: They can send traffic to endpoints that are gone. Run `sluice doctor leftover-rules`.

  - name: SluiceKernelFeatureMissing fires only where one is
    interval: 1m
    input_series:
      - {series: 'sluice_degraded_features{job="sluice", instance="a"}', values: 1x20}
      - {series: 'sluice_degraded_features{job="sluice", instance="b"}', values: 0x20}
    alert_rule_test:
      - {alertname: SluiceKernelFeatureMissing, eval_time: 14m}
      - alertname: SluiceKernelFeatureMissing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: info, job: sluice, instance: a}
            exp_annotations:
              summary: The rules on a do without a kernel feature.
              description: "`sluice doctor kernel-matches` says which, and what is lost."
