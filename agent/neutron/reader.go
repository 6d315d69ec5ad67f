package neutron

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"shunt/agent/model"
	"shunt/agent/oslo"
)

// Reader asks the server what a node should carry, beside a running agent and without a trace: it sends no heartbeat
// and no status, and reads no queue but that of its own replies.
type Reader struct{ link *link }

// NewReader checks the settings.
func NewReader(settings Settings, host string, log *slog.Logger) (*Reader, error) {
	settings.Broker.Name = "shunt check on " + host
	link, err := newLink(settings, log, nil)
	return &Reader{link}, err
}

// TryLogins connects once to each broker.
func (r *Reader) TryLogins(ctx context.Context) []oslo.Login { return r.link.conn.TryLogins(ctx) }

// Open connects, and makes sure that the server answers and is not too old.
// After that the Reader may be used until stop is called.
func (r *Reader) Open(ctx context.Context) (stop func(), err error) {
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	go func() {
		defer close(done)
		r.link.conn.Run(ctx)
	}()
	stop = func() {
		cancel()
		<-done
	}
	select {
	case <-r.link.conn.Connected():
		err = r.link.admitServer(ctx)
	case <-time.After(r.link.settings.ResponseTimeout):
		err = fmt.Errorf("connect in time: %w", errors.Join(context.DeadlineExceeded, r.link.conn.Err()))
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		stop()
		return nil, err
	}
	return stop, nil
}

// Ports answers for plugged ports. The update lacks tunnel peers and forwarding entries: the server gives those only
// to an agent that registers its tunnel address and reports its ports up.
func (r *Reader) Ports(ctx context.Context, node model.SwitchSettings, ids []model.PortID) (model.SwitchUpdate, error) {
	cache := newCache(node, r.link.log)
	view := newView(cache, node)
	for _, id := range ids {
		view.plug(id)
	}
	update := model.SwitchUpdate{Synced: true}
	if node.DistributedRouting {
		macs, err := r.link.listDVRMACs(ctx, node.Host)
		if err != nil {
			return update, err
		}
		if macs.Local != (model.MAC{}) {
			update.DVRMACs = macs
		}
	}
	for pulled := true; pulled; {
		view.update(&update)
		pulled = false
		for kind := range queryKinds {
			plan := queryPlans[kind]
			for batch := view.pulls[kind].take(plan.batch); batch != nil; batch = view.pulls[kind].take(plan.batch) {
				asOf := cache.tick()
				objects, err := r.link.pull(ctx, plan.resource, plan.field, batch)
				if err != nil {
					return update, err
				}
				view.pulled(kind, batch, objects, asOf)
				pulled = true
			}
		}
	}
	return update, nil
}

// ErrBoundElsewhere is why Routers leaves a router unread. It says nothing against the router.
var ErrBoundElsewhere = errors.New("not all of its ports are bound to this node, as with an HA, distributed or moved router, " +
	"and asking the server for it would bind them")

// Routers returns those of the given routers that are scheduled to the node. It cannot list the node's routers,
// because the server takes that call for an offer to host more.
func (r *Reader) Routers(ctx context.Context, node model.RouterSettings, ids []model.RouterID) ([]*model.Router, error) {
	source := &RouterSource{link: r.link, node: node, registered: make(chan struct{}), routers: map[model.RouterID][]string{}}
	close(source.registered)
	const chunkSize = 32
	var routers []*model.Router
	for chunk := range slices.Chunk(ids, chunkSize) {
		unsettled, err := r.unsettledRouters(ctx, node.Host, chunk)
		if err != nil {
			return nil, err
		}
		var settled []model.RouterID
		for _, id := range chunk {
			if unsettled[id] {
				routers = append(routers, &model.Router{ID: id, Invalid: ErrBoundElsewhere})
			} else {
				settled = append(settled, id)
			}
		}
		fetched, err := source.Routers(ctx, settled)
		if err != nil {
			return nil, err
		}
		routers = append(routers, fetched...)
	}
	return routers, nil
}

// unsettledRouters finds the routers with a port that sync_routers would bind to host.
func (r *Reader) unsettledRouters(ctx context.Context, host string, ids []model.RouterID) (map[model.RouterID]bool, error) {
	objects, err := r.link.pull(ctx, portResource, "device_id", asStrings(ids))
	if err != nil {
		return nil, err
	}
	unsettled := map[model.RouterID]bool{}
	for _, o := range objects {
		var owner struct {
			Router model.RouterID `json:"device_id"`
		}
		if err := json.Unmarshal(o.fields, &owner); err != nil {
			return nil, fmt.Errorf("read port %s: %w", o.id, err)
		}
		if p, _ := decodePort(o, host); p == nil || !p.local || p.host != host {
			unsettled[owner.Router] = true
		}
	}
	return unsettled, nil
}
