nodes:
  - {name: node1, tunnel_address: "fd91::1"}
  - {name: node2, tunnel_address: "fd91::2"}

networks:
  - {name: blue, type: vxlan, vni: 101, mtu: 1430, subnets: ["fd01::/64"]}

security_groups:
  - name: bench
    rules:
      - {direction: egress, family: ipv6}
      - {direction: ingress, family: ipv6, protocol: udp, ports: 5000-5999}

ports:
  - {name: client, node: node1, network: blue, mac: "fa:16:3e:00:01:11", addresses: ["fd01::11"], security_groups: [bench]}
  - {name: remote, node: node2, network: blue, mac: "fa:16:3e:00:01:13", addresses: ["fd01::13"], security_groups: [bench]}
