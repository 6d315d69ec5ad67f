# Values for OpenStack-Helm's neutron chart. Build the image from packaging/container/Dockerfile, and name it here.
images:
  tags:
    neutron_openvswitch_agent: registry.example/neutron:shunt
    neutron_l3: registry.example/neutron:shunt
    neutron_dhcp: registry.example/neutron:shunt
    neutron_metadata: registry.example/neutron:shunt

pod:
  # The probes must be root to see the agent's sockets. The agent itself runs as neutron.
  security_context:
    neutron_ovs_agent:
      container:
        neutron_ovs_agent:
          runAsUser: 0
    neutron_l3_agent:
      container:
        neutron_l3_agent:
          runAsUser: 0
    neutron_dhcp_agent:
      container:
        neutron_dhcp_agent:
          runAsUser: 0
    neutron_metadata_agent:
      container:
        neutron_metadata_agent:
          runAsUser: 0
  mounts:
    # This pod has the host's /run already.
    neutron_ovs_agent:
      neutron_ovs_agent:
        volumeMounts:
          - {name: bpf, mountPath: /sys/fs/bpf}
        volumes:
          - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
    neutron_l3_agent:
      neutron_l3_agent:
        volumeMounts:
          - {name: bpf, mountPath: /sys/fs/bpf}
          - {name: run-shunt, mountPath: /run/shunt}
        volumes:
          - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
          - {name: run-shunt, hostPath: {path: /run/shunt, type: DirectoryOrCreate}}
    neutron_dhcp_agent:
      neutron_dhcp_agent:
        volumeMounts:
          - {name: run-shunt, mountPath: /run/shunt}
        volumes:
          - {name: run-shunt, hostPath: {path: /run/shunt, type: DirectoryOrCreate}}
    neutron_metadata_agent:
      neutron_metadata_agent:
        volumeMounts:
          - {name: run-shunt, mountPath: /run/shunt}
        volumes:
          - {name: run-shunt, hostPath: {path: /run/shunt, type: DirectoryOrCreate}}

network:
  share_namespaces: true

conf:
  neutron:
    fastpath:
      enabled: true
