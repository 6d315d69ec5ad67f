package applier

import (
	"shunt/agent/l2/ext/hybridfw"
	"shunt/agent/linux/conntrack"
	"shunt/agent/model"
	"shunt/agent/policy"
)

// Review says what becomes of the connections in one zone: it returns the mark that a connection should have. A nil
// Review has them all deleted.
type Review func(first policy.Packet) hybridfw.Mark

func (review Review) mark(entry conntrack.Entry) hybridfw.Mark {
	return review(policy.Packet{
		Protocol: entry.Original.Protocol, Source: entry.Original.Source, Destination: entry.Original.Destination,
		ICMPType: entry.ICMPType, ICMPCode: entry.ICMPCode,
	})
}

// ReviewConnections goes through the current namespace's conntrack table once, for all zones in reviews. It leaves the
// marks of the connections that a helper has admitted, which need no rule.
func ReviewConnections(reviews map[model.Zone]Review) error {
	if len(reviews) == 0 {
		return nil
	}
	var table conntrack.Table
	defer table.Close()
	wrong, err := table.Find(func(entry conntrack.Entry) bool {
		review, wanted := reviews[entry.Zone]
		return wanted && (review == nil || !entry.Expected && review.mark(entry) != hybridfw.Mark(entry.Mark)&hybridfw.MarkMask)
	})
	if err != nil {
		return err
	}
	for _, entry := range wrong {
		if review := reviews[entry.Zone]; review == nil {
			err = table.Delete(entry)
		} else {
			err = table.Update(entry, conntrack.Change{Mark: uint32(review.mark(entry)), MarkMask: uint32(hybridfw.MarkMask)})
		}
		if err != nil {
			return err
		}
	}
	return nil
}
