package l2

import (
	"slices"
	"testing"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
	"shunt/test/rpctest"
)

func TestAPortHasItsLogsBeforeItIsWired(t *testing.T) {
	const group, elsewhere, firstLog = 60, 61, 70
	n := newNode(t)
	n.logs = true
	var logs []rpc.Object
	var want []model.LogID
	for i, log := range []struct {
		fields   fields
		concerns bool
	}{
		{fields{"project_id": "port's"}, true},
		{fields{"project_id": "group's"}, true},
		{fields{"project_id": "another"}, false},
		{fields{"project_id": "port's", "enabled": false}, false},
		{fields{"project_id": "port's", "resource_type": cache.SNATLogs}, false},
		{fields{"project_id": "port's", "resource_id": rpctest.UUID(elsewhere)}, false},
		{fields{"project_id": "admin", "resource_id": rpctest.UUID(group)}, true},
		{fields{"project_id": "admin", "target_id": rpctest.UUID(vm)}, true},
		{fields{"project_id": "port's", "target_id": rpctest.UUID(elsewhere), "resource_id": rpctest.UUID(group)}, false},
	} {
		all := fields{"resource_type": cache.SecurityGroupLogs, "event": "ALL", "enabled": true}
		for key, value := range log.fields {
			all[key] = value
		}
		if logs = append(logs, rpctest.NewObject(firstLog+i, 1, all)); log.concerns {
			want = append(want, model.LogID(rpctest.UUID(firstLog+i)))
		}
	}
	ids := func() (ids []model.LogID) {
		for _, log := range n.vm().Logs {
			ids = append(ids, log.ID)
		}
		return ids
	}

	n.ask(cache.PortQuery)(vmWith(1, fields{"project_id": "port's", "security_group_ids": []string{rpctest.UUID(group)}}))
	n.ask(cache.GroupQuery)(rpctest.NewObject(group, 1, fields{"project_id": "group's"}))
	rpctest.Expect(t, "port before the logs", n.vm(), nil)
	n.ask(cache.LogQuery)(logs...)
	rpctest.Expect(t, "logs", ids(), want)
	n.push(rpc.Log, "deleted", logs[0])
	rpctest.Expect(t, "logs after a deletion", ids(), slices.Clone(want[1:]))
}
