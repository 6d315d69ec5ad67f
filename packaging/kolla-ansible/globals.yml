# Copy to /etc/kolla/globals.d/shunt.yml, and the folder config to /etc/kolla/config.
# Build the two images from packaging/container/Dockerfile, with "-shunt" added to their tags.
neutron_openvswitch_agent_tag: "{{ neutron_tag }}-shunt"
neutron_l3_agent_tag: "{{ neutron_tag }}-shunt"

# The agents share the fast path's maps, which must also outlast their containers. With /run/shunt, "shunt status"
# in either container shows both.
neutron_openvswitch_agent_extra_volumes:
  - /sys/fs/bpf:/sys/fs/bpf
  - /run/shunt:/run/shunt
neutron_l3_agent_extra_volumes:
  - /sys/fs/bpf:/sys/fs/bpf
  - /run/shunt:/run/shunt
