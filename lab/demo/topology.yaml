nodes:
  - {name: node1, tunnel_address: 10.91.0.1}
  - {name: node2, tunnel_address: 10.91.0.2}

networks:
  - {name: blue, type: vxlan, vni: 101, subnets: [10.1.0.0/24], dhcp: [{subnet: 10.1.0.0/24}]}
  - {name: public, type: flat, physical_network: external, subnets: [203.0.113.0/24]}

security_groups:
  - name: client
    rules:
      - {direction: egress}
  - name: web
    rules:
      - {direction: egress}
      - {direction: ingress, protocol: tcp, ports: 80}
      - {direction: ingress, protocol: tcp, ports: 5000-5099}
      - {direction: ingress, protocol: udp, ports: 5000-5099}

ports:
  - name: client
    node: node1
    network: blue
    mac: fa:16:3e:00:01:11
    addresses: [10.1.0.11]
    security_groups: [client]
  - name: web
    node: node2
    network: blue
    mac: fa:16:3e:00:01:12
    addresses: [10.1.0.12]
    security_groups: [web]

routers:
  - name: router
    node: node1
    interfaces:
      - {network: blue, addresses: [10.1.0.1]}
    gateway: {network: public, addresses: [203.0.113.2], next_hops: [203.0.113.1]}
    floating_ips:
      - {address: 203.0.113.12, fixed_ip: 10.1.0.12}
