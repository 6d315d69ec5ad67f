# promtool test rules alerts_test.yml
#
# In each test the instance "bad" has the fault, and "good" comes close to it and must stay silent.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="bad",job="shunt"}', values: 0x30}
      - {series: 'up{instance="good",job="shunt"}', values: 1x18 0 0 1x9}
      - {series: 'up{instance="good",job="other"}', values: 0x30}
    alert_rule_test:
      - alertname: ShuntAgentDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, job: shunt, severity: critical}
            exp_annotations:
              summary: "The Shunt agent at bad does not answer."
              description: "Ports and routers that exist keep forwarding, but no change is applied. Read the agent's log."

  - interval: 1m
    input_series:
      - {series: 'shunt_alive{instance="bad"}', values: 0x30}
      - {series: 'shunt_alive{instance="good"}', values: 1x30}
    alert_rule_test:
      - alertname: ShuntAgentStuck
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: "The loop of the Shunt agent at bad is stuck."
              description: "Send the agent SIGQUIT, which ends it with a stack trace on standard error, and start it again."

  - interval: 1m
    input_series:
      - {series: 'shunt_ovs_connected{instance="bad",daemon="ovs-vswitchd"}', values: 0x30}
      - {series: 'shunt_ovs_connected{instance="good",daemon="ovs-vswitchd"}', values: 1x19 0 1x9}
    alert_rule_test:
      - alertname: ShuntOVSDisconnected
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, daemon: ovs-vswitchd, severity: critical}
            exp_annotations:
              summary: "The Shunt agent at bad cannot reach ovs-vswitchd."
              description: "Check that Open vSwitch runs. The agent writes its flows again when it is back."

  - interval: 1m
    input_series:
      - {series: 'shunt_broker_connected{instance="bad"}', values: 0x30}
      - {series: 'shunt_broker_connected{instance="good"}', values: 1x19 0 1x9}
    alert_rule_test:
      - alertname: ShuntBrokerDisconnected
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: "The Shunt agent at bad is not connected to RabbitMQ."
              description: "No change reaches the node, and neither does a revoked rule. `shunt status` gives the cause."

  - interval: 1m
    input_series:
      - {series: 'shunt_source_connected{instance="bad"}', values: 0x30}
      - {series: 'shunt_source_connected{instance="good"}', values: 0x30}
      - {series: 'shunt_broker_connected{instance="bad"}', values: 1x30}
      - {series: 'shunt_broker_connected{instance="good"}', values: 0x30}
    alert_rule_test:
      - alertname: ShuntServerSilent
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: "neutron-server does not answer the heartbeats from bad."
              description: "The broker is within reach. Check the server's RPC workers."

  - interval: 1m
    input_series:
      - {series: 'shunt_in_sync{instance="bad"}', values: 0x30}
      - {series: 'shunt_in_sync{instance="good"}', values: 0x9 1 0x19}
    alert_rule_test:
      - alertname: ShuntOutOfSync
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "The Shunt agent at bad is behind its source."
              description: "A change has not come into force. `shunt status` says what the agent waits for."

  - interval: 1m
    input_series:
      - {series: 'shunt_reconcile_errors_total{instance="bad"}', values: 0+1x30}
      - {series: 'shunt_reconcile_errors_total{instance="good"}', values: 0x16 9x13}
    alert_rule_test:
      - alertname: ShuntReconcileFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "The Shunt agent at bad keeps failing to apply a change."
              description: "`shunt status` gives the last error."

  - interval: 1m
    input_series:
      - {series: 'shunt_ports{instance="bad",state="failed"}', values: 2x30}
      - {series: 'shunt_ports{instance="good",state="failed"}', values: 0x30}
      - {series: 'shunt_ports{instance="good",state="unbound"}', values: 3x30}
    alert_rule_test:
      - alertname: ShuntPortsFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, state: failed, severity: warning}
            exp_annotations:
              summary: "Ports at bad cannot be wired: 2."
              description: "`shunt status` names each, with the cause."

  - interval: 1m
    input_series:
      - {series: 'shunt_routers{instance="bad",state="refused"}', values: 1x30}
      - {series: 'shunt_routers{instance="good",state="refused"}', values: 0x30}
      - {series: 'shunt_routers{instance="good",state="up"}', values: 3x30}
    alert_rule_test:
      - alertname: ShuntRoutersFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, state: refused, severity: warning}
            exp_annotations:
              summary: "Routers at bad are refused: 1."
              description: "`shunt status` names each, with the cause."

  - interval: 1m
    input_series:
      - {series: 'shunt_dhcp_networks{instance="bad",state="unwired"}', values: 2x30}
      - {series: 'shunt_dhcp_networks{instance="good",state="unwired"}', values: 0x18 1 1 0x9}
      - {series: 'shunt_dhcp_networks{instance="good",state="up"}', values: 3x30}
    alert_rule_test:
      - alertname: ShuntNetworksFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, state: unwired, severity: warning}
            exp_annotations:
              summary: "DHCP networks at bad are unwired: 2."
              description: "Their new ports may not become ACTIVE. `shunt status` names each, with the cause."

  - interval: 1m
    input_series:
      - {series: 'shunt_metadata_requests_total{instance="bad",outcome="nova_failed"}', values: 0+1x30}
      - {series: 'shunt_metadata_requests_total{instance="good",outcome="nova_failed"}', values: 0x17 5x12}
      - {series: 'shunt_metadata_requests_total{instance="good",outcome="unknown_guest"}', values: 0+9x30}
    alert_rule_test:
      - alertname: ShuntMetadataFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, outcome: nova_failed, severity: warning}
            exp_annotations:
              summary: "Requests for metadata at bad keep ending as nova_failed."
              description: "VMs may boot without their keys. The agent's log has the cause."

  - interval: 1m
    input_series:
      - {series: 'shunt_metering_unreported{instance="bad"}', values: 3x30}
      - {series: 'shunt_metering_unreported{instance="good"}', values: 0x17 3 3 3 0x9}
    alert_rule_test:
      - alertname: ShuntUsageUnreported
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "The metering agent at bad cannot deliver its reports."
              description: "It goes on counting, and keeps them. `shunt status` has the cause."

  - interval: 1m
    input_series:
      - {series: 'shunt_service_up{instance="bad",extension="dhcp"}', values: 0x30}
      - {series: 'shunt_service_up{instance="good",extension="dhcp"}', values: 1x17 0 0 0 1x9}
    alert_rule_test:
      - alertname: ShuntServiceDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, extension: dhcp, severity: warning}
            exp_annotations:
              summary: "The extension dhcp at bad does not serve the node's guests."
              description: "VMs may lose their leases, or boot without their keys. `shunt status` gives the cause."

  - interval: 1m
    input_series:
      - {series: 'shunt_port_wiring_duration_seconds_bucket{instance="bad",le="30"}', values: 0+5x30}
      - {series: 'shunt_port_wiring_duration_seconds_bucket{instance="good",le="30"}', values: 0+19x30}
      - {series: 'shunt_port_wiring_duration_seconds_bucket{instance="bad",le="60"}', values: 0+10x30}
      - {series: 'shunt_port_wiring_duration_seconds_bucket{instance="good",le="60"}', values: 0+20x30}
      - {series: 'shunt_port_wiring_duration_seconds_bucket{instance="bad",le="+Inf"}', values: 0+10x30}
      - {series: 'shunt_port_wiring_duration_seconds_bucket{instance="good",le="+Inf"}', values: 0+20x30}
    alert_rule_test:
      - alertname: ShuntSlowWiring
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "One port in ten at bad takes over 30 s to be wired."
              description: "Compare the time of calls to neutron-server with the time of reconcile passes."

  - interval: 1m
    input_series:
      - {series: 'shunt_rpc_failures_total{instance="bad",method="bulk_pull",reason="timeout"}', values: 0+1x30}
      - {series: 'shunt_rpc_failures_total{instance="good",method="bulk_pull",reason="timeout"}', values: 4x30}
      - {series: 'shunt_rpc_failures_total{instance="good",method="bulk_pull",reason="disconnected"}', values: 0+1x30}
    alert_rule_test:
      - alertname: ShuntRPCFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, method: bulk_pull, severity: warning}
            exp_annotations:
              summary: "Calls of bulk_pull from bad keep failing."
              description: "The agent retries. Its log has the server's error."

  - interval: 1m
    input_series:
      - {series: 'shunt_fastpath_enabled{instance="bad"}', values: 0x30}
      - {series: 'shunt_fastpath_enabled{instance="good"}', values: 1x10 0x19}
    alert_rule_test:
      - alertname: ShuntFastPathOff
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "The fast path at bad is configured but off."
              description: "All traffic takes Open vSwitch. `shunt status` says why."

  - interval: 1m
    input_series:
      - {series: 'shunt_fastpath_map_entries{instance="bad",map="flows"}', values: 95x30}
      - {series: 'shunt_fastpath_map_entries{instance="good",map="flows"}', values: 85x30}
      - {series: 'shunt_fastpath_map_capacity{instance="bad",map="flows"}', values: 100x30}
      - {series: 'shunt_fastpath_map_capacity{instance="good",map="flows"}', values: 100x30}
    alert_rule_test:
      - alertname: ShuntMapNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, map: flows, severity: warning}
            exp_annotations:
              summary: "The map flows at bad is over 90% full."
              description: "What does not fit takes Open vSwitch. For the map flows, raise [fastpath] max_flows."

  - interval: 1m
    input_series:
      - {series: 'shunt_fastpath_cache_full_total{instance="bad"}', values: 0+100x30}
      - {series: 'shunt_fastpath_cache_full_total{instance="good"}', values: 0+10x30}
      - {series: 'shunt_fastpath_leases_total{instance="bad"}', values: 0+1000x30}
      - {series: 'shunt_fastpath_leases_total{instance="good"}', values: 0+1000x30}
    alert_rule_test:
      - alertname: ShuntFlowCacheFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "Flows at bad find no room in the fast path."
              description: "They take Open vSwitch. Raise [fastpath] max_flows."

  - interval: 1m
    input_series:
      - {series: 'shunt_fastpath_table_full_total{instance="bad"}', values: 0+100x30}
      - {series: 'shunt_fastpath_table_full_total{instance="good"}', values: 0+10x30}
      - {series: 'shunt_fastpath_connections_opened_total{instance="bad"}', values: 0+1000x30}
      - {series: 'shunt_fastpath_connections_opened_total{instance="good"}', values: 0+1000x30}
    alert_rule_test:
      - alertname: ShuntConnectionTableFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "New connections at bad find no room in the fast path."
              description: "They take Open vSwitch. Look for a flood, or raise net.netfilter.nf_conntrack_max."

  - interval: 1m
    input_series:
      - {series: 'shunt_fastpath_disagreements_total{instance="bad"}', values: 0 0 1x30}
      - {series: 'shunt_fastpath_opening_enabled{instance="bad"}', values: 1 1 0x30}
      - {series: 'shunt_fastpath_disagreements_total{instance="recovered"}', values: 0 0 1x30}
      - {series: 'shunt_fastpath_opening_enabled{instance="recovered"}', values: 1 1 0 1x30}
      - {series: 'shunt_fastpath_disagreements_total{instance="userspace"}', values: 0x30}
      - {series: 'shunt_fastpath_opening_enabled{instance="userspace"}', values: 0x30}
    alert_rule_test:
      - alertname: ShuntSelfCheckFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "The fast path at bad let a connection open that Open vSwitch refuses."
              description: "New connections take Open vSwitch. `shunt status` names the connection; report it with `shunt bundle`."

  - interval: 1m
    input_series:
      - {series: 'shunt_port_drops_total{instance="bad",port="web",reason="unbound"}', values: 0+5x30}
      - {series: 'shunt_port_drops_total{instance="migrating",port="web",reason="unbound"}', values: 0+5x3 15x26}
      - {series: 'shunt_port_drops_total{instance="filtered",port="web",reason="no_rule"}', values: 0+5x30}
    alert_rule_test:
      - alertname: ShuntUnboundPortSends
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, port: web, reason: unbound, severity: warning}
            exp_annotations:
              summary: "Port web at bad keeps sending, but is not wired."
              description: "Its guest has no network. `shunt status` gives the port's state."

  - interval: 1m
    input_series:
      - {series: 'shunt_port_drops_total{instance="bad",port="web",reason="spoofed"}', values: 0+60000x30}
      - {series: 'shunt_port_drops_total{instance="good",port="web",reason="spoofed"}', values: 0+60x30}
    alert_rule_test:
      - alertname: ShuntPortSpoofs
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, port: web, reason: spoofed, severity: warning}
            exp_annotations:
              summary: "Port web at bad keeps sending what it may not."
              description: "Its guest may lack an address pair, or be attacking. `shunt watch --port` shows the packets."
