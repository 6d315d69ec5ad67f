# Alert rules for Shunt's agents, which ShuntAgentDown expects in the job "shunt".
# docs/reference/metrics.md has the scrape job.
groups:
  - name: shunt
    rules:
      - alert: ShuntAgentDown
        expr: up{job="shunt"} == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "The Shunt agent at {{ $labels.instance }} does not answer."
          description: "Ports and routers that exist keep forwarding, but no change is applied. Read the agent's log."

      - alert: ShuntAgentStuck
        expr: shunt_alive == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The loop of the Shunt agent at {{ $labels.instance }} is stuck."
          description: "Send the agent SIGQUIT, which ends it with a stack trace on standard error, and start it again."

      - alert: ShuntOVSDisconnected
        expr: shunt_ovs_connected == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The Shunt agent at {{ $labels.instance }} cannot reach {{ $labels.daemon }}."
          description: "Check that Open vSwitch runs. The agent writes its flows again when it is back."

      - alert: ShuntBrokerDisconnected
        expr: shunt_broker_connected == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The Shunt agent at {{ $labels.instance }} is not connected to RabbitMQ."
          description: "No change reaches the node, and neither does a revoked rule. `shunt status` gives the cause."

      - alert: ShuntServerSilent
        expr: shunt_source_connected == 0 and shunt_broker_connected == 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "neutron-server does not answer the heartbeats from {{ $labels.instance }}."
          description: "The broker is within reach. Check the server's RPC workers."

      - alert: ShuntOutOfSync
        expr: shunt_in_sync == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The Shunt agent at {{ $labels.instance }} is behind its source."
          description: "A change has not come into force. `shunt status` says what the agent waits for."

      - alert: ShuntReconcileFailing
        expr: increase(shunt_reconcile_errors_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The Shunt agent at {{ $labels.instance }} keeps failing to apply a change."
          description: "`shunt status` gives the last error."

      - alert: ShuntPortsFailed
        expr: shunt_ports{state="failed"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Ports at {{ $labels.instance }} cannot be wired: {{ $value }}."
          description: "`shunt status` names each, with the cause."

      - alert: ShuntRoutersFailed
        expr: shunt_routers{state=~"failed|refused"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Routers at {{ $labels.instance }} are {{ $labels.state }}: {{ $value }}."
          description: "`shunt status` names each, with the cause."

      - alert: ShuntNetworksFailed
        expr: shunt_dhcp_networks{state=~"failed|refused|unwired"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "DHCP networks at {{ $labels.instance }} are {{ $labels.state }}: {{ $value }}."
          description: "Their new ports may not become ACTIVE. `shunt status` names each, with the cause."

      - alert: ShuntMetadataFailing
        expr: increase(shunt_metadata_requests_total{outcome=~"server_failed|nova_failed"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests for metadata at {{ $labels.instance }} keep ending as {{ $labels.outcome }}."
          description: "VMs may boot without their keys. The agent's log has the cause."

      - alert: ShuntUsageUnreported
        expr: shunt_metering_unreported > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The metering agent at {{ $labels.instance }} cannot deliver its reports."
          description: "It goes on counting, and keeps them. `shunt status` has the cause."

      - alert: ShuntServiceDown
        expr: shunt_service_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The extension {{ $labels.extension }} at {{ $labels.instance }} does not serve the node's guests."
          description: "VMs may lose their leases, or boot without their keys. `shunt status` gives the cause."

      - alert: ShuntSlowWiring
        expr: histogram_quantile(0.9, rate(shunt_port_wiring_duration_seconds_bucket[15m])) > 30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One port in ten at {{ $labels.instance }} takes over 30 s to be wired."
          description: "Compare the time of calls to neutron-server with the time of reconcile passes."

      - alert: ShuntRPCFailing
        expr: sum without (reason) (increase(shunt_rpc_failures_total{reason!="disconnected"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Calls of {{ $labels.method }} from {{ $labels.instance }} keep failing."
          description: "The agent retries. Its log has the server's error."

      - alert: ShuntFastPathOff
        expr: shunt_fastpath_enabled == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The fast path at {{ $labels.instance }} is configured but off."
          description: "All traffic takes Open vSwitch. `shunt status` says why."

      - alert: ShuntMapNearlyFull
        expr: shunt_fastpath_map_entries / shunt_fastpath_map_capacity > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The map {{ $labels.map }} at {{ $labels.instance }} is over 90% full."
          description: "What does not fit takes Open vSwitch. For the map flows, raise [fastpath] max_flows."

      - alert: ShuntFlowCacheFull
        expr: rate(shunt_fastpath_cache_full_total[5m]) > 0.05 * rate(shunt_fastpath_leases_total[5m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Flows at {{ $labels.instance }} find no room in the fast path."
          description: "They take Open vSwitch. Raise [fastpath] max_flows."

      - alert: ShuntConnectionTableFull
        expr: rate(shunt_fastpath_table_full_total[5m]) > 0.05 * rate(shunt_fastpath_connections_opened_total[5m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "New connections at {{ $labels.instance }} find no room in the fast path."
          description: "They take Open vSwitch. Look for a flood, or raise net.netfilter.nf_conntrack_max."

      - alert: ShuntSelfCheckFailed
        expr: shunt_fastpath_disagreements_total > 0 and shunt_fastpath_opening_enabled == 0
        labels: {severity: warning}
        annotations:
          summary: "The fast path at {{ $labels.instance }} let a connection open that Open vSwitch refuses."
          description: "New connections take Open vSwitch. `shunt status` names the connection; report it with `shunt bundle`."

      - alert: ShuntUnboundPortSends
        expr: rate(shunt_port_drops_total{reason="unbound"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Port {{ $labels.port }} at {{ $labels.instance }} keeps sending, but is not wired."
          description: "Its guest has no network. `shunt status` gives the port's state."

      - alert: ShuntPortSpoofs
        expr: rate(shunt_port_drops_total{reason="spoofed"}[5m]) > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Port {{ $labels.port }} at {{ $labels.instance }} keeps sending what it may not."
          description: "Its guest may lack an address pair, or be attacking. `shunt watch --port` shows the packets."
