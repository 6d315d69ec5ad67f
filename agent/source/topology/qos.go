package topology

import "shunt/agent/model"

// QoS is a port's QoS policy.
type QoS struct {
	// Egress limits what the port sends, and Ingress what it receives.
	Egress  QoSLimit `yaml:"egress,omitempty"`
	Ingress QoSLimit `yaml:"ingress,omitempty"`
	MinKbps uint32   `yaml:"min_kbps,omitempty"`
	// DSCP is nil if packets keep their own.
	DSCP *uint8 `yaml:"dscp,omitempty"`
}

// QoSLimit limits one direction of a port. A rate of zero is no limit, and a burst of zero is the default one.
type QoSLimit struct {
	Kbps          uint32 `yaml:"kbps,omitempty"`
	BurstKbits    uint32 `yaml:"burst_kbits,omitempty"`
	Kpps          uint32 `yaml:"kpps,omitempty"`
	BurstKpackets uint32 `yaml:"burst_kpackets,omitempty"`
}

func (q QoS) toModel() model.QoS {
	qos := model.QoS{Egress: model.QoSLimit(q.Egress), Ingress: model.QoSLimit(q.Ingress), MinKbps: q.MinKbps}
	if q.DSCP != nil {
		qos.MarkDSCP, qos.DSCP = true, *q.DSCP
	}
	return qos
}

func (c *checker) qos(qos QoS, at path) {
	if qos.DSCP != nil && *qos.DSCP > model.MaxDSCP {
		c.add(at.key("dscp"), "must be from 0 to %d", model.MaxDSCP)
	}
	if qos.Egress.Kbps != 0 && qos.MinKbps > qos.Egress.Kbps {
		c.add(at.key("min_kbps"), "exceeds the egress limit of %d", qos.Egress.Kbps)
	}
	c.qosLimit(qos.Egress, at.key("egress"))
	c.qosLimit(qos.Ingress, at.key("ingress"))
}

func (c *checker) qosLimit(limit QoSLimit, at path) {
	if limit.BurstKbits != 0 && limit.Kbps == 0 {
		c.add(at.key("burst_kbits"), "needs kbps")
	}
	if limit.BurstKpackets != 0 && limit.Kpps == 0 {
		c.add(at.key("burst_kpackets"), "needs kpps")
	}
}
