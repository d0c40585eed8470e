# A Prometheus rule file. docs/alerts.md says what to do about each alert.
#
# Only the leader reports real values, so the masters' series are aggregated, and an alert survives
# a change of leader. A problem that can affect every worker at once is counted, and gives one
# alert.
#
# The chart takes the number that ends an expression for the alert's threshold. For an expression that
# ends otherwise, a threshold is one that the alert's value must exceed.
groups:
  - name: nodemark-master
    rules:
      - alert: NodemarkNoLeader
        expr: absent(nodemark_master_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No nodemark master leads, so new nodes get no labels.
      - alert: NodemarkRivalMaster
        expr: max without (instance, pod, node) (nodemark_master_rival_master) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: NFD's master is writing the Nodes too, and may remove their labels.
      - alert: NodemarkChangesHeld
        expr: max without (instance, pod, node) (nodemark_master_held_changes) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The brake holds {{ $value }} changes that would evict pods, or that pass maxRemovals.
      - alert: NodemarkRulesUnknown
        expr: max without (instance, pod, node) (nodemark_master_rules_unknown) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Rules or NodeFeatures cannot be listed or went with their CRD, so nothing is removed from any Node.
      - alert: NodemarkStartupTaintStuck
        expr: >-
          max without (instance, pod, node) (nodemark_master_startup_taint_nodes) > 0
          and max without (instance, pod, node) (nodemark_master_startup_taint_oldest_seconds) > 15 * 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value }} nodes have the startup taint and wait for their {{ $labels.waiting_for }},
            one of them for over 15 minutes.
      - alert: NodemarkUpdatesFailing
        expr: max without (instance, pod, node) (nodemark_master_updates_failed) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} updates have run out of retries."
      - alert: NodemarkWorkersSilent
        expr: max without (instance, pod, node) (nodemark_master_workers_silent) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes are left untouched, as their workers have not reported."
      - alert: NodemarkPaused
        expr: max without (instance, pod, node) (nodemark_master_paused) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: nodemark has been paused for an hour.
      - alert: NodemarkQueueSlow
        expr: >-
          histogram_quantile(0.5,
            sum without (instance, pod, node) (rate(nodemark_master_queue_wait_seconds_bucket[10m]))) > 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most updates wait over a minute for their turn.
      - alert: NodemarkRuleErrors
        expr: sum without (instance, pod, node) (increase(nodemark_master_rule_errors_total[1h])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A NodeFeatureRule has failed in the last hour.
      - alert: NodemarkRuleBroken
        expr: max without (instance, pod, node) (nodemark_master_broken_rules) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} rules have an error. What they gave stays as it is until they are fixed."
      - alert: NodemarkKeyContested
        expr: max without (instance, pod, node) (nodemark_master_contested_keys) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Writes of {{ $value }} keys on Nodes are delayed, as something else rewrites them or their values flap.
      - alert: NodemarkMasterConfigError
        expr: max without (instance, pod, node) (nodemark_master_config_error) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The master's config is bad. The last good one is in force.
      - alert: NodemarkCertificateExpiring
        expr: >-
          min without (instance, pod, node) (nodemark_master_certificate_expiry_timestamp_seconds > 0)
          - time() < 14 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A master's certificate ends in {{ $value | humanizeDuration }}.
      - alert: NodemarkDevicesUnhealthy
        expr: max without (instance, pod, node) (nodemark_master_unhealthy_devices) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} GPUs or MIG devices are out of service."
      - alert: NodemarkRdmaPortsUnhealthy
        expr: max without (instance, pod, node) (nodemark_master_unhealthy_rdma_ports) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} RDMA ports have a fault."
      - alert: NodemarkNodesLackHardware
        expr: max without (instance, pod, node) (nodemark_master_nodes_lacking_hardware) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes have fewer of some device than the rest of their pool."
      - alert: NodemarkGpusCordoned
        expr: max without (instance, pod, node) (nodemark_master_cordoned_gpus) > 0
        for: 1d
        labels: {severity: info}
        annotations:
          summary: GPUs have been cordoned for a day; now {{ $value }} are.
      - alert: NodemarkShadowDiffers
        expr: max without (instance, pod, node) (nodemark_master_shadow_differences) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Out of shadow mode, nodemark would change {{ $value }} nodes.
      - alert: NodemarkWorkersDown
        expr: >-
          max without (instance, pod, node) (nodemark_master_outage_nodes{state="worker-down"}) > 0
          and max without (instance, pod, node) (nodemark_master_outage_oldest_seconds) > 10 * 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The workers of {{ $value }} nodes have gone, one of them over 10 minutes ago.
      - alert: NodemarkWorkersFlapping
        expr: >-
          max without (instance, pod, node) (nodemark_master_outage_nodes{state="worker-flapping"}) > 0
          and max without (instance, pod, node) (nodemark_master_outage_oldest_seconds) > 10 * 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The workers of {{ $value }} nodes keep disconnecting, one of them for over 10 minutes.
      - alert: NodemarkWorkersMissing
        expr: >-
          max without (instance, pod, node) (nodemark_master_outage_nodes{state="worker-missing"}) > 0
          and max without (instance, pod, node) (nodemark_master_outage_oldest_seconds) > 10 * 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: No worker has started on {{ $value }} nodes, on one of them for over 10 minutes.

  - name: nodemark-worker
    rules:
      - alert: NodemarkWorkersDisconnected
        expr: count without (instance, pod, node) (nodemark_worker_connected == 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} workers cannot reach the master."
      - alert: NodemarkWorkerConfigError
        expr: >-
          count without (instance, pod, node)
          (nodemark_worker_config_error > 0 or nodemark_worker_nvidia_config_error > 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} workers have a bad config. The last good one is in force."
      - alert: NodemarkDraFailing
        expr: count without (instance, pod, node) (nodemark_worker_dra_error > 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} workers have DRA on, and cannot serve it."
      - alert: NodemarkSourcesUnknown
        expr: count without (instance, pod, node) (nodemark_worker_unknown_sets > 0)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} workers cannot read a source, so what it could give stays as it is on their nodes."
      - alert: NodemarkPluginNotRegistered
        expr: count without (instance, pod, node) (nodemark_worker_plugin_registered == 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: On {{ $value }} nodes the kubelet does not take {{ $labels.resource }}, so no pod can get it.
      - alert: NodemarkTopologyStale
        expr: count without (instance, pod, node) (nodemark_worker_topology_stale > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes have a NodeResourceTopology that is out of date."
