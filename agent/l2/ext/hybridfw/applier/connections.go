package applier

import (
	"shunt/agent/l2/ext/hybridfw"
	"shunt/agent/linux/conntrack"
	"shunt/agent/model"
	"shunt/agent/policy"
)

func markFor(review hybridfw.Review, entry conntrack.Entry) hybridfw.Mark {
	return review(policy.Packet{
		Protocol: entry.Original.Protocol, Source: entry.Original.Source, Destination: entry.Original.Destination,
		ICMPType: entry.ICMPType, ICMPCode: entry.ICMPCode,
	})
}

// reviewConnections goes through the current namespace's conntrack table once, for all zones in reviews. It leaves the
// marks of the connections that a helper has admitted, which need no rule.
func reviewConnections(reviews map[model.Zone]hybridfw.Review) error {
	if len(reviews) == 0 {
		return nil
	}
	var table conntrack.Table
	defer table.Close()
	wrong, err := table.Find(func(entry conntrack.Entry) bool {
		review, wanted := reviews[entry.Zone]
		return wanted && (review == nil || !entry.Expected && markFor(review, entry) != hybridfw.Mark(entry.Mark)&hybridfw.MarkMask)
	})
	if err != nil {
		return err
	}
	for _, entry := range wrong {
		if review := reviews[entry.Zone]; review == nil {
			err = table.Delete(entry)
		} else {
			err = table.Update(entry, conntrack.Change{Mark: uint32(markFor(review, entry)), MarkMask: uint32(hybridfw.MarkMask)})
		}
		if err != nil {
			return err
		}
	}
	return nil
}
