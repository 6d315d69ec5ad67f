# Copy to /etc/kolla/globals.d/shunt.yml, and the folder config to /etc/kolla/config.
# Build the images from packaging/container/Dockerfile, with "-shunt" added to their tags.
neutron_openvswitch_agent_tag: "{{ neutron_tag }}-shunt"
neutron_l3_agent_tag: "{{ neutron_tag }}-shunt"
neutron_dhcp_agent_tag: "{{ neutron_tag }}-shunt"
neutron_metadata_agent_tag: "{{ neutron_tag }}-shunt"
neutron_metering_agent_tag: "{{ neutron_tag }}-shunt"

# The L2, L3 and metering agents share the fast path's maps, which must also outlast their containers. With
# /run/shunt, "shunt status" in any container shows all agents.
neutron_openvswitch_agent_extra_volumes:
  - /sys/fs/bpf:/sys/fs/bpf
  - /run/shunt:/run/shunt
neutron_l3_agent_extra_volumes:
  - /sys/fs/bpf:/sys/fs/bpf
  - /run/shunt:/run/shunt
neutron_metering_agent_extra_volumes:
  - /sys/fs/bpf:/sys/fs/bpf
  - /run/netns:/run/netns:shared
  - /run/shunt:/run/shunt
neutron_dhcp_agent_extra_volumes:
  - /run/shunt:/run/shunt
neutron_metadata_agent_extra_volumes:
  - /run/shunt:/run/shunt
