package host

import (
	"shunt/agent/iptables"
	"shunt/agent/linux/conntrack"
	"shunt/agent/model"
)

// Review says what becomes of the connections in one zone. It is told whether a connection has iptables.RevokedMark,
// and returns whether it should. A nil Review has them all deleted.
type Review func(opening iptables.Opening, marked bool) bool

// ReviewConnections goes through the current namespace's conntrack table once, for all zones in reviews.
func ReviewConnections(reviews map[model.Zone]Review) error {
	if len(reviews) == 0 {
		return nil
	}
	var table conntrack.Table
	defer table.Close()
	wrong, err := table.Find(func(entry conntrack.Entry) bool {
		review, wanted := reviews[entry.Zone]
		if review == nil {
			return wanted
		}
		first, marked := entry.Original, entry.Mark&iptables.RevokedMark != 0
		opening := iptables.Opening{
			Protocol: first.Protocol, Source: first.Source, Destination: first.Destination, ICMPType: entry.ICMPType, ICMPCode: entry.ICMPCode,
		}
		// A helper has admitted an expected connection, whatever the rules say.
		return !entry.Expected && review(opening, marked) != marked
	})
	if err != nil {
		return err
	}
	for _, entry := range wrong {
		if reviews[entry.Zone] == nil {
			err = table.Delete(entry)
		} else {
			err = table.Update(entry, conntrack.Change{Mark: ^entry.Mark, MarkMask: iptables.RevokedMark})
		}
		if err != nil {
			return err
		}
	}
	return nil
}
