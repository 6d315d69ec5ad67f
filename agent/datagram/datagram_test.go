package datagram

import (
	"bytes"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"shunt/agent/model"
)

func samples(size int) []Datagram {
	payload := bytes.Repeat([]byte("payload"), size)[:size]
	between := func(from, to string) Datagram {
		return Datagram{End{model.MAC{2, 1}, netip.MustParseAddrPort(from)}, End{model.MAC{2, 2}, netip.MustParseAddrPort(to)}, payload}
	}
	return []Datagram{between("10.0.0.1:53", "10.0.0.2:40000"), between("[fd00::1]:53", "[fd00::2]:40000")}
}

func TestAnotherDecoderAcceptsTheFrames(t *testing.T) {
	for _, size := range []int{1, 100, 1232} {
		for _, d := range samples(size) {
			frames := d.Frames(1)
			packet := gopacket.NewPacket(frames[0], layers.LayerTypeEthernet, gopacket.Default)
			udp, ok := packet.TransportLayer().(*layers.UDP)
			if !ok || len(frames) != 1 || !bytes.Equal(udp.Payload, d.Payload) {
				t.Fatalf("%d frames, the first of them %v", len(frames), packet)
			}
			if err := udp.SetNetworkLayerForChecksum(packet.NetworkLayer()); err != nil {
				t.Fatal(err)
			}
			if err, wrong := packet.VerifyChecksums(); err != nil || len(wrong) > 0 {
				t.Errorf("%v: %v, %v", d.From, err, wrong)
			}
			tagged := slices.Concat(frames[0][:macsLength], []byte{0x81, 0, 0xe0, 0}, frames[0][macsLength:], []byte("padding"))
			if read, err := Parse(tagged); err != nil || !reflect.DeepEqual(read, d) {
				t.Errorf("%v is read as %v: %v", d, read, err)
			}
		}
	}
}

func TestFragmentsAndCutFramesAreRefused(t *testing.T) {
	var refused [][]byte
	for _, d := range samples(4096) {
		refused = append(refused, d.Frames(1)...)
	}
	for _, d := range samples(10) {
		frame := d.Frames(1)[0]
		for length := range frame {
			refused = append(refused, frame[:length])
		}
	}
	for _, frame := range refused {
		if _, err := Parse(frame); err == nil || len(frame) > macsLength+2+mtu {
			t.Errorf("a frame of %d bytes has the error %v", len(frame), err)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, d := range samples(10) {
		f.Add(d.Frames(1)[0])
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		d, err := Parse(frame)
		if err != nil || len(d.Payload) > mtu-ipv6Length-udpLength {
			return
		}
		if again, err := Parse(d.Frames(1)[0]); err != nil || !reflect.DeepEqual(again, d) {
			t.Errorf("%v comes back as %v: %v", d, again, err)
		}
	})
}
