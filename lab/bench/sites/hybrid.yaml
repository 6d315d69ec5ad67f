nodes:
  - {name: node1, tunnel_address: 10.91.0.1}
  - {name: node2, tunnel_address: 10.91.0.2}

networks:
  - {name: blue, type: vxlan, vni: 101, subnets: [10.1.0.0/24]}

security_groups:
  - name: bench
    rules:
      - {direction: egress}
      - {direction: ingress, protocol: tcp, ports: 5000-5999}
      - {direction: ingress, protocol: udp, ports: 5000-5999}

ports:
  - {name: client, node: node1, network: blue, mac: "fa:16:3e:00:01:11", addresses: [10.1.0.11], security_groups: [bench]}
  - {name: remote, node: node2, network: blue, mac: "fa:16:3e:00:01:13", addresses: [10.1.0.13], security_groups: [bench]}
