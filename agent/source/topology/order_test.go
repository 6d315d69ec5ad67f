package topology

import (
	"maps"
	"reflect"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"shunt/agent/model"
)

// merge takes in changes as the agent does.
func merge[K comparable, V any](have, changes map[K]V) {
	maps.Copy(have, changes)
	maps.DeleteFunc(have, func(_ K, value V) bool { return reflect.ValueOf(value).IsZero() })
}

func TestAnyOrderOfReloadsAndEntriesEndsAlike(t *testing.T) {
	text := sample(t)
	edits := [][2]string{
		{"192.0.2.2", "192.0.2.3"}, {"admin_up: no", "admin_up: yes"}, {"[10.0.0.2]", "[10.0.0.20]"},
		{"node: node2", "node: node1"}, {"security_groups: [web]", "security_groups: [db]"},
		{"remote_group: db", "remote_group: web"}, {"8000-8099", "443"},
	}
	follow := func(files ...*File) model.SwitchUpdate {
		var last switchState
		have := last.since(last)
		for _, file := range files {
			next := file.switchState(node1)
			update := next.since(last)
			merge(have.Groups, update.Groups)
			merge(have.AddressSets, update.AddressSets)
			merge(have.Forwarding, update.Forwarding)
			merge(have.Tunnels, update.Tunnels)
			last, have.Ports = next, next.ports
		}
		return have
	}
	rapid.Check(t, func(r *rapid.T) {
		var files []*File
		var edited string
		for range rapid.IntRange(1, 4).Draw(r, "reloads") {
			edited = text
			for _, edit := range edits {
				if rapid.Bool().Draw(r, edit[1]) {
					edited = strings.Replace(edited, edit[0], edit[1], 1)
				}
			}
			file := mustParse(t, edited)
			file.Nodes = rapid.Permutation(file.Nodes).Draw(r, "nodes")
			file.Networks = rapid.Permutation(file.Networks).Draw(r, "networks")
			file.SecurityGroups = rapid.Permutation(file.SecurityGroups).Draw(r, "groups")
			file.Ports = rapid.Permutation(file.Ports).Draw(r, "ports")
			files = append(files, file)
		}
		if diff := cmp.Diff(follow(mustParse(t, edited)), follow(files...), byValue); diff != "" {
			r.Fatalf("-fresh +reloaded:\n%s", diff)
		}
	})
}
