package topology

import "shunt/agent/model"

// Subport lets the VM behind one port reach another port of the file by a VLAN tag.
type Subport struct {
	Port string          `yaml:"port"`
	VLAN model.SegmentID `yaml:"vlan"`
}

// trunk returns nil for a port without subports.
func (f *File) trunk(parent *Port) *model.Trunk {
	if len(parent.Subports) == 0 {
		return nil
	}
	trunk := &model.Trunk{ID: model.TrunkID(parent.Name)}
	for _, subport := range parent.Subports {
		trunk.Subports = append(trunk.Subports,
			model.Subport{Port: model.PortID(subport.Port), MAC: f.Port(subport.Port).MAC, VLAN: subport.VLAN})
	}
	return trunk
}

func (c *checker) subports(parent *Port, at path) {
	for i, subport := range parent.Subports {
		at := at.index(i)
		c.segmentID("VLAN in trunk "+parent.Name, model.NetworkVLAN, subport.VLAN, at.key("vlan"))
		switch port := refer(c, c.ports, "ports", subport.Port, at.key("port")); {
		case port == nil:
		case len(port.Subports) > 0:
			c.add(at.key("port"), "%s has subports itself, and trunks do not nest", port.Name)
		case port.Node != parent.Node:
			c.add(at.key("port"), "%s is on %s, but must be on its parent's node, %s", port.Name, port.Node, parent.Node)
		default:
			c.claim("subport", port.Name, at.key("port"))
		}
	}
}
