nodes:
  - name: node1
    tunnel_address: "fd00:91::1"
    floating_gateways: [{network: public, addresses: [203.0.113.5]}]
  - {name: node2, tunnel_address: "fd00:91::2"}

networks:
  - {name: blue, type: vxlan, vni: 101, subnets: [10.1.0.0/24]}
  - {name: red, type: vxlan, vni: 102, subnets: [10.2.0.0/24]}
  - {name: green, type: vxlan, vni: 103, subnets: [10.3.0.0/24]}
  - {name: vrrp, type: vxlan, vni: 104}
  - {name: over-gre, type: gre, gre_key: 101, subnets: [10.4.0.0/24]}
  - {name: over-geneve, type: geneve, vni: 101, subnets: [10.5.0.0/24]}
  - {name: public, type: flat, physical_network: external, subnets: [203.0.113.0/24]}

security_groups:
  - name: clients
    rules:
      - {direction: egress, protocol: tcp, ports: 1-4999}
      - {direction: egress, protocol: udp}
  - name: servers
    rules:
      - {direction: egress}
      - {direction: ingress, protocol: tcp, ports: 443}
      - {direction: ingress, protocol: udp, ports: 4000-4099}
      - {direction: ingress, protocol: tcp, ports: 3306, remote_group: clients}

ports:
  - {name: client, node: node1, network: blue, mac: "fa:16:3e:00:01:11", addresses: [10.1.0.11], security_groups: [clients]}
  - {name: near, node: node1, network: blue, mac: "fa:16:3e:00:01:12", addresses: [10.1.0.12], security_groups: [servers]}
  - {name: routed, node: node1, network: red, mac: "fa:16:3e:00:02:11", addresses: [10.2.0.11], security_groups: [servers]}
  - {name: far, node: node2, network: red, mac: "fa:16:3e:00:02:12", addresses: [10.2.0.12], security_groups: [servers]}
  - {name: guarded, node: node1, network: green, mac: "fa:16:3e:00:03:11", addresses: [10.3.0.11], security_groups: [servers]}
  - {name: gre1, node: node1, network: over-gre, mac: "fa:16:3e:00:04:11", addresses: [10.4.0.11], security_groups: [servers]}
  - {name: gre2, node: node2, network: over-gre, mac: "fa:16:3e:00:04:12", addresses: [10.4.0.12], security_groups: [servers]}
  - {name: geneve1, node: node1, network: over-geneve, mac: "fa:16:3e:00:05:11", addresses: [10.5.0.11], security_groups: [servers]}
  - {name: geneve2, node: node2, network: over-geneve, mac: "fa:16:3e:00:05:12", addresses: [10.5.0.12], security_groups: [servers]}
  - {name: parent, node: node1, network: blue, mac: "fa:16:3e:00:01:13", addresses: [10.1.0.13], port_security: false,
     subports: [{port: child, vlan: 7}]}
  - {name: child, node: node1, network: red, mac: "fa:16:3e:00:02:13", addresses: [10.2.0.13], security_groups: [servers]}

routers:
  - name: edge
    distributed: true
    node: node2
    interfaces:
      - {network: blue, addresses: [10.1.0.1]}
      - {network: red, addresses: [10.2.0.1]}
    gateway: {network: public, addresses: [203.0.113.2]}
    floating_ips: [{address: 203.0.113.12, fixed_ip: 10.1.0.12}]
  - name: pair
    ha: {nodes: [node2, node1], network: vrrp}
    interfaces: [{network: green, addresses: [10.3.0.1]}]
