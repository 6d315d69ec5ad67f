version: 1
nodes:
  - {name: node1, tunnel_address: 192.0.2.1}
  - {name: node2, tunnel_address: 192.0.2.2}
networks:
  - {name: blue, type: vxlan, vni: 100, subnets: [10.0.0.0/24, "fd00::/64"]}
  - {name: office, type: vlan, physical_network: physnet1, vlan: 010, mtu: 9000}
security_groups:
  - name: web
    rules:
      - {direction: egress}
      - {direction: ingress, protocol: tcp, ports: 8000-8099, remote_prefix: "fd00::/64"}
      - {direction: ingress, family: IPv6, protocol: icmp, icmp_type: 128, icmp_code: 0}
      - {direction: ingress, protocol: 47, remote_group: db}
  - name: db
ports:
  - name: web
    network: blue
    node: node1
    mac: fa:16:3e:00:00:01
    addresses: [10.0.0.1, "fd00::1"]
    security_groups: [web]
  - &db
    name: db1
    network: blue
    node: node2
    mac: fa:16:3e:00:00:02
    addresses: [10.0.0.2]
    security_groups: [db]
    address_pairs:
      - address: 10.0.0.100
      - {address: 0.0.0.0/0, mac: "00:00:5e:00:01:01"}
  - <<: *db
    name: db2
    mac: fa:16:3e:00:00:03
    addresses: [10.0.0.3]
    admin_up: no
  - {name: 1e3, network: office, node: node1, mac: "52:54:00:12:34:56", port_security: false}
