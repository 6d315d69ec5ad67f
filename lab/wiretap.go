package lab

import (
	"errors"

	"github.com/mdlayher/packet"
)

// Wiretap opens a packet socket that sees every frame on one of the lab's networks, and can send frames into it. A
// network is named as the NIC that leads to it, such as UnderlayNIC.
func (l *Lab) Wiretap(network string) (*packet.Conn, error) {
	conn, err := l.fabric.ListenFrames(network)
	if err != nil {
		return nil, err
	}
	if err := conn.SetPromiscuous(true); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}
