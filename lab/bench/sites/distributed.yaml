nodes:
  - {name: node1, tunnel_address: 10.91.0.1}
  - {name: node2, tunnel_address: 10.91.0.2, floating_gateways: [{network: public, addresses: [203.0.113.3]}]}

networks:
  - {name: blue, type: vxlan, vni: 101, subnets: [10.1.0.0/24]}
  - {name: green, type: vxlan, vni: 102, subnets: [10.2.0.0/24]}
  - {name: public, type: flat, physical_network: external, subnets: [203.0.113.0/24]}

security_groups:
  - name: bench
    rules:
      - {direction: egress}
      - {direction: ingress, protocol: tcp, ports: 5000-5999}
      - {direction: ingress, protocol: udp, ports: 5000-5999}

ports:
  - {name: client, node: node1, network: blue, mac: "fa:16:3e:00:01:11", addresses: [10.1.0.11], security_groups: [bench]}
  - {name: routed, node: node2, network: green, mac: "fa:16:3e:00:02:11", addresses: [10.2.0.11], security_groups: [bench]}
  - {name: masqueraded, node: node2, network: green, mac: "fa:16:3e:00:02:12", addresses: [10.2.0.12], security_groups: [bench]}

routers:
  - name: router
    node: node1
    distributed: true
    interfaces:
      - {network: blue, addresses: [10.1.0.1]}
      - {network: green, addresses: [10.2.0.1]}
    gateway: {network: public, addresses: [203.0.113.2], next_hops: [203.0.113.1]}
    floating_ips:
      - {address: 203.0.113.11, fixed_ip: 10.2.0.11}
