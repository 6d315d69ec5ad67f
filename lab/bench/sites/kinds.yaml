nodes:
  - {name: node1, tunnel_address: 10.91.0.1}
  - {name: node2, tunnel_address: 10.91.0.2}

networks:
  - {name: blue, type: vxlan, vni: 101, subnets: [10.1.0.0/24]}
  - {name: green, type: vxlan, vni: 102, subnets: [10.2.0.0/24]}
  - {name: geneve, type: geneve, vni: 103, subnets: [10.3.0.0/24]}
  - {name: gre, type: gre, gre_key: 104, subnets: [10.4.0.0/24]}

security_groups:
  - name: bench
    rules:
      - {direction: egress}
      - {direction: ingress, protocol: icmp}
      - {direction: ingress, protocol: udp, ports: 5000-5999}

ports:
  - {name: client, node: node1, network: blue, mac: "fa:16:3e:00:01:11", addresses: [10.1.0.11], security_groups: [bench]}
  - {name: remote, node: node2, network: blue, mac: "fa:16:3e:00:01:12", addresses: [10.1.0.12], security_groups: [bench]}
  - {name: trunk1, node: node1, network: blue, mac: "fa:16:3e:00:01:13", addresses: [10.1.0.13], security_groups: [bench],
     subports: [{port: subport1, vlan: 10}]}
  - {name: trunk2, node: node2, network: blue, mac: "fa:16:3e:00:01:14", addresses: [10.1.0.14], security_groups: [bench],
     subports: [{port: subport2, vlan: 10}]}
  - {name: subport1, node: node1, network: green, mac: "fa:16:3e:00:02:11", addresses: [10.2.0.11], security_groups: [bench]}
  - {name: subport2, node: node2, network: green, mac: "fa:16:3e:00:02:12", addresses: [10.2.0.12], security_groups: [bench]}
  # The limits are far above what the workload sends.
  - {name: limited1, node: node1, network: blue, mac: "fa:16:3e:00:01:15", addresses: [10.1.0.15], security_groups: [bench],
     qos: &limits {egress: {kbps: 1000000}, ingress: {kbps: 1000000}}}
  - {name: limited2, node: node2, network: blue, mac: "fa:16:3e:00:01:16", addresses: [10.1.0.16], security_groups: [bench], qos: *limits}
  - {name: geneve1, node: node1, network: geneve, mac: "fa:16:3e:00:03:11", addresses: [10.3.0.11], security_groups: [bench]}
  - {name: geneve2, node: node2, network: geneve, mac: "fa:16:3e:00:03:12", addresses: [10.3.0.12], security_groups: [bench]}
  - {name: gre1, node: node1, network: gre, mac: "fa:16:3e:00:04:11", addresses: [10.4.0.11], security_groups: [bench]}
  - {name: gre2, node: node2, network: gre, mac: "fa:16:3e:00:04:12", addresses: [10.4.0.12], security_groups: [bench]}
