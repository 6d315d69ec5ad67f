# Adds Shunt to the image of a stock agent, of kolla or of OpenStack-Helm. From the top of the source tree:
#
#   make build
#   docker build -f packaging/container/Dockerfile --build-arg BASE=IMAGE -t IMAGE-shunt .
ARG BASE
FROM ${BASE}

# The container starts as root so that its probes can see the agent's sockets. The agent runs as neutron.
USER root
COPY bin/shunt packaging/container/launch packaging/container/link /opt/shunt/bin/
RUN /opt/shunt/bin/link
ENV PATH=/opt/shunt/bin:$PATH
