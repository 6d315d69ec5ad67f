package lab

import (
	"errors"
	"fmt"
	"slices"
)

// uplinksOf returns the cables of the named NICs, or of all.
func (l *Lab) uplinksOf(ns *Namespace, nics []string) ([]cable, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var found []cable
	for _, u := range l.uplinks {
		if end := u[1]; end.ns == ns && (len(nics) == 0 || slices.Contains(nics, end.device)) {
			found = append(found, u)
		}
	}
	if len(found) < len(nics) {
		return nil, fmt.Errorf("%s lacks one of the NICs %q", ns.Name, nics)
	}
	return found, nil
}

// CutOff pulls the cables out of the named NICs of a node, or out of all of them. They lose their carrier, and the
// node's processes run on.
func (n *Node) CutOff(nics ...string) error {
	uplinks, err := n.lab.uplinksOf(n.Namespace, nics)
	fabric := n.lab.fabric
	for _, u := range uplinks {
		err = errors.Join(err, fabric.withLink(u[0].device, "take down", fabric.Netlink.LinkSetDown))
	}
	return err
}

// Reconnect undoes CutOff, and returns once the NICs carry frames again.
func (n *Node) Reconnect(nics ...string) error {
	uplinks, err := n.lab.uplinksOf(n.Namespace, nics)
	for _, u := range uplinks {
		err = errors.Join(err, u.setUp())
	}
	return err
}
