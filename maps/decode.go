package maps

import (
	"net/netip"
	"reflect"
	"regexp"
	"strings"

	"shunt/bpf"
)

// Counters says what became of the packets that the input hooks saw.
type Counters struct {
	Hits, Misses uint64
	// Bytes adds up the frames of the hits.
	Bytes uint64
	// MissReasons has every reason, also those that count zero.
	MissReasons map[string]uint64
	// Leases counts confirmed packets that earned their flow a lease, and CacheFull those that found no room.
	Leases, CacheFull uint64
	// Opened counts the connections that have opened, and TableFull the first packets that found no room for one.
	Opened, TableFull uint64
	// OverLimit counts the packets that were dropped for a rate limit.
	OverLimit uint64
}

// DecodeCounters adds up the counters of all CPUs.
func DecodeCounters(perCPU []bpf.ShuntCounters) Counters {
	sum := Counters{MissReasons: map[string]uint64{}}
	for _, cpu := range perCPU {
		sum.Hits += cpu.Hits
		sum.Bytes += cpu.Bytes
		sum.Leases += cpu.Leases
		sum.CacheFull += cpu.CacheFull
		sum.Opened += cpu.Opened
		sum.OverLimit += cpu.OverLimit
		sum.TableFull += cpu.TableFull
		for i, reason := range missReasons {
			count := reflect.ValueOf(cpu.Misses).Field(1 + i).Uint() // The first field only fixes the layout.
			sum.MissReasons[reason] += count
			sum.Misses += count
		}
	}
	return sum
}

// missReasons names the counters, and the outcomes that select them.
var missReasons = func() []string {
	var names []string
	for field := range reflect.TypeFor[bpf.ShuntMisses]().Fields() {
		if field.IsExported() {
			names = append(names, strings.ToLower(wordStart.ReplaceAllString(field.Name, "${1}_$2")))
		}
	}
	return names
}()

// wordStart finds where bpf2go has dropped an underscore.
var wordStart = regexp.MustCompile(`(.)([A-Z])`)

// Tally counts the packets that came from one port, or were sent to one router.
type Tally struct{ Hits, Misses uint64 }

// DecodeTally adds up the tallies of all CPUs.
func DecodeTally(perCPU []bpf.ShuntTally) (sum Tally) {
	for _, cpu := range perCPU {
		sum.Hits += cpu.Hits
		sum.Misses += cpu.Misses
	}
	return sum
}

func decodeEndpoints(tuple bpf.ShuntTuple) (source, destination netip.AddrPort) {
	return netip.AddrPortFrom(decodeAddress(tuple.Source, tuple.Ipv6), tuple.SourcePort),
		netip.AddrPortFrom(decodeAddress(tuple.Destination, tuple.Ipv6), tuple.DestinationPort)
}
