package l3

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"shunt/agent/model"
	"shunt/agent/source/neutron/rpc"
)

type wirePortForwarding struct {
	FloatingIP    string `json:"floatingip_id"`
	Protocol      string `json:"protocol"`
	InternalIP    string `json:"internal_ip_address"`
	ExternalPorts string `json:"external_port_range"`
	InternalPorts string `json:"internal_port_range"`
}

func decodePortForwarding(o rpc.Object) (floatingIP string, f model.PortForwarding, err error) {
	var w wirePortForwarding
	if err := json.Unmarshal(o.Fields, &w); err != nil {
		return "", f, err
	}
	f.ID = o.ID
	var errProtocol, errIP, errExternal, errInternal error
	f.Protocol, errProtocol = model.ParseProtocol(w.Protocol, model.IPv4)
	f.InternalIP, errIP = parseIPv4(w.InternalIP)
	f.ExternalPorts, errExternal = parsePortRange(w.ExternalPorts)
	f.InternalPorts, errInternal = parsePortRange(w.InternalPorts)
	if err := errors.Join(errProtocol, errIP, errExternal, errInternal); err != nil {
		return "", f, err
	}
	if !slices.Contains([]model.Protocol{model.TCP, model.UDP, model.SCTP, model.DCCP}, f.Protocol) {
		return "", f, fmt.Errorf("protocol %.32q cannot be forwarded", w.Protocol)
	}
	if width := f.InternalPorts.Max - f.InternalPorts.Min; width != 0 && width != f.ExternalPorts.Max-f.ExternalPorts.Min {
		return "", f, errors.New("the port ranges differ in length")
	}
	return w.FloatingIP, f, nil
}

// parsePortRange reads "80" or "80:89".
func parsePortRange(text string) (model.PortRange, error) {
	first, last, isRange := strings.Cut(text, ":")
	if !isRange {
		last = first
	}
	low, errLow := strconv.ParseUint(first, 10, 16)
	high, errHigh := strconv.ParseUint(last, 10, 16)
	if errLow != nil || errHigh != nil || low == 0 || low > high {
		return model.PortRange{}, fmt.Errorf("%.32q is not a range of ports", text)
	}
	return model.PortRange{Min: uint16(low), Max: uint16(high)}, nil
}
