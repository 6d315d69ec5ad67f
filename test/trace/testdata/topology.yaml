nodes:
  - {name: node1, tunnel_address: 10.91.0.1}
  - {name: node2, tunnel_address: 10.91.0.2}

networks:
  - {name: blue, type: vxlan, vni: 101, subnets: [10.1.0.0/24, "fd00:1::/64"]}
  - {name: red, type: vxlan, vni: 102, subnets: [10.2.0.0/24, "fd00:2::/64"]}
  - {name: scoped, type: vxlan, vni: 103, subnets: [10.3.0.0/24], address_scope: other}
  - {name: public, type: flat, physical_network: external, subnets: [203.0.113.0/24]}

security_groups:
  - name: clients
    rules:
      - {direction: egress, protocol: tcp, ports: 1-4999}
      - {direction: egress, protocol: udp}
      - {direction: egress, protocol: icmp}
      - {direction: egress, family: ipv6}
  - name: servers
    rules:
      - {direction: egress}
      - {direction: ingress, protocol: tcp, ports: 443}
      - {direction: ingress, protocol: udp, ports: 4000-4099}
      - {direction: ingress, protocol: tcp, ports: 3306, remote_group: clients}
      - {direction: ingress, protocol: icmp, icmp_type: 8, remote_prefix: 10.1.0.0/24}
      - {direction: ingress, family: ipv6, protocol: tcp, ports: 443, remote_prefix: "fd00::/16"}
      - {direction: ingress, protocol: icmpv6, remote_group: clients}
      - {direction: ingress, protocol: tcp, ports: 5000}
  - name: stateless
    stateless: true
    rules:
      - {direction: ingress, protocol: udp, ports: 4000}

ports:
  - {name: client, node: node1, network: blue, mac: "fa:16:3e:00:01:11", addresses: [10.1.0.11, "fd00:1::11"], security_groups: [clients]}
  - {name: near, node: node1, network: blue, mac: "fa:16:3e:00:01:12", addresses: [10.1.0.12, "fd00:1::12"], security_groups: [servers]}
  - {name: far, node: node2, network: blue, mac: "fa:16:3e:00:01:13", addresses: [10.1.0.13, "fd00:1::13"], security_groups: [servers]}
  - {name: open, node: node1, network: blue, mac: "fa:16:3e:00:01:14", addresses: [10.1.0.14], port_security: false}
  - {name: off, node: node1, network: blue, mac: "fa:16:3e:00:01:15", addresses: [10.1.0.15], security_groups: [servers], admin_up: false}
  - {name: plain, node: node1, network: blue, mac: "fa:16:3e:00:01:16", addresses: [10.1.0.16], security_groups: [stateless]}
  - {name: routed, node: node1, network: red, mac: "fa:16:3e:00:02:11", addresses: [10.2.0.11, "fd00:2::11"], security_groups: [servers]}
  - {name: apart, node: node1, network: scoped, mac: "fa:16:3e:00:03:11", addresses: [10.3.0.11], security_groups: [servers]}

routers:
  - name: edge
    node: node1
    interfaces:
      - {network: blue, addresses: [10.1.0.1, "fd00:1::1"]}
      - {network: red, addresses: [10.2.0.1, "fd00:2::1"]}
      - {network: scoped, addresses: [10.3.0.1]}
    gateway: {network: public, addresses: [203.0.113.2]}
    floating_ips:
      - {address: 203.0.113.12, fixed_ip: 10.1.0.12}
      - address: 203.0.113.20
        port_forwardings:
          - {protocol: tcp, external_ports: 8443, fixed_ip: 10.2.0.11, internal_ports: 443}
