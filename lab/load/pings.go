package load

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// echoRequest has ping's usual size. The kernel fills in the identifier and the checksum.
var echoRequest = [8 + 56]byte{8}

// openPings leaves the answering to the server's kernel.
func (g *Generator) openPings(ctx context.Context) error {
	if err := os.WriteFile("/proc/sys/net/ipv4/ping_group_range", []byte("0 0"), 0); err != nil {
		return err
	}
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.IPPROTO_ICMP)
	if err != nil {
		return err
	}
	g.flow.client = socket(fd)
	if err := g.flow.client.connect(g.path.Target); err != nil {
		return err
	}
	for range stallTimeout / lossTimeout {
		if answered, err := g.ping(ctx); answered > 0 || err != nil {
			return err
		}
	}
	return errTimeout
}

func (g *Generator) ping(ctx context.Context) (answered int, err error) {
	if _, err := g.flow.client.write(echoRequest[:]); err != nil {
		return 0, err
	}
	if _, err = g.receive(ctx, g.flow.client, lossTimeout); errors.Is(err, errTimeout) {
		return 0, nil
	}
	return 1, err
}
