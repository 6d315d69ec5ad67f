package hybridfw

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"shunt/agent/model"
	"shunt/agent/set"
)

const (
	setPrefix = "NIPv"
	// setIDLength is how much of a group's UUID the stock agent puts into an ipset's name.
	setIDLength = 24
)

var (
	plainPattern = regexp.MustCompile(`^[A-Za-z0-9._-]+$`)
	uuidPattern  = regexp.MustCompile(`^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)
)

// Nameable reports whether the names that are derived from a port's ID can stand in a rule as they are.
func Nameable(id model.PortID) bool { return plainPattern.MatchString(id.TapDevice()) }

// SetName returns the name of the ipset that holds an address set's members of one IP version.
func SetName(id model.AddressSetID, family model.Family) string {
	name := string(id)
	// Names in a topology file may have any characters, and may differ only at their ends.
	if !uuidPattern.MatchString(name) && (len(name) >= setIDLength || !plainPattern.MatchString(name)) {
		sum := sha256.Sum256([]byte(name))
		name = hex.EncodeToString(sum[:])
	}
	return fmt.Sprintf("%s%d%.*s", setPrefix, family, setIDLength, name)
}

// SetFamily returns the IP version of one of the hybrid firewall's ipsets, and zero for anyone else's.
func SetFamily(name string) model.Family {
	switch {
	case strings.HasPrefix(name, setPrefix+"4"):
		return model.IPv4
	case strings.HasPrefix(name, setPrefix+"6"):
		return model.IPv6
	}
	return 0
}

// Sets holds the members of ipsets by name.
type Sets map[string][]netip.Prefix

// SetMembers returns the members of one IP version as an ipset holds them, sorted. It holds none that is known by MAC.
func SetMembers(members []model.Member, family model.Family) []netip.Prefix {
	var held []netip.Prefix
	for _, member := range members {
		switch {
		case !family.Has(member.Prefix), member.ByMAC():
		case member.Prefix.Bits() > 0:
			held = append(held, member.Prefix.Masked())
		// An ipset cannot hold a prefix of no length.
		case family == model.IPv4:
			held = append(held, netip.MustParsePrefix("0.0.0.0/1"), netip.MustParsePrefix("128.0.0.0/1"))
		default:
			held = append(held, netip.MustParsePrefix("::/1"), netip.MustParsePrefix("8000::/1"))
		}
	}
	slices.SortFunc(held, netip.Prefix.Compare)
	return slices.Compact(held)
}

// DiffMembers returns what turns have into want.
func DiffMembers(have, want []netip.Prefix) (added, removed []netip.Prefix) {
	if slices.Equal(have, want) {
		return nil, nil
	}
	return set.Without(want, have), set.Without(have, want)
}

// SetChanges describes what turns have into want.
func SetChanges(have, want Sets) []model.Change {
	var changes []model.Change
	for _, name := range set.Sorted(want) {
		if _, exists := have[name]; !exists {
			changes = append(changes, model.Change{Action: model.Add, Kind: "ipset", Text: name})
		}
		added, removed := DiffMembers(have[name], want[name])
		for _, member := range added {
			changes = append(changes, model.Change{Action: model.Add, Kind: "ipset member", Text: name + " " + member.String()})
		}
		for _, member := range removed {
			changes = append(changes, model.Change{Action: model.Remove, Kind: "ipset member", Text: name + " " + member.String()})
		}
	}
	for _, name := range set.Without(set.Sorted(have), set.Sorted(want)) {
		changes = append(changes, model.Change{Action: model.Remove, Kind: "ipset", Text: name})
	}
	return changes
}
