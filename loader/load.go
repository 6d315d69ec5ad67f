package loader

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/rlimit"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// Hook is the kind of hook at which packets enter the fast path.
type Hook string

// The hooks.
const (
	// TC suits the kernel datapath, and leaves guests their segmentation offload.
	TC Hook = "tc"
	// XDP suits the userspace datapath, whose packet sockets get a frame before TC does.
	XDP Hook = "xdp"
)

func (h Hook) programs() []string {
	if h == XDP {
		return []string{bpf.ShuntProgShuntXdp, bpf.ShuntProgShuntConfirm, bpf.ShuntProgShuntWatchIn, bpf.ShuntProgShuntWatchOut}
	}
	return []string{
		bpf.ShuntProgShuntPort, bpf.ShuntProgShuntLimited, bpf.ShuntProgShuntUplink, bpf.ShuntProgShuntTunnel, bpf.ShuntProgShuntConfirm,
		bpf.ShuntProgShuntImport, bpf.ShuntProgShuntRouterIn, bpf.ShuntProgShuntRouterOut, bpf.ShuntProgShuntLimitIn, bpf.ShuntProgShuntLimitOut,
	}
}

// FastPath is the loaded programs and their maps. Only KillSwitch, Counters, Tally and SetOverloaded may be called from several goroutines.
type FastPath struct {
	attacher
	hook       Hook
	collection *ebpf.Collection
	build      ebpf.MapID
	node       bpf.ShuntNode
	// native says that the uplink has native XDP.
	native bool
}

// Load loads the programs and pins them with their maps. What this build pinned earlier is reused as it is, so
// traffic goes on flowing through an agent's restart. Any others are replaced, and their programs detached.
func Load(settings model.FastPathSettings, hook Hook) (*FastPath, error) {
	spec, err := specFor(settings, hook)
	if err != nil {
		return nil, err
	}
	if err := makePinPath(settings.PinPath); err != nil {
		return nil, err
	}
	if !pinsFit(settings.PinPath, spec) {
		// Unload does nothing once another build has removed the maps that it knows.
		if err := errors.Join(Unload(settings.PinPath), unpinVerified(settings.PinPath)); err != nil {
			return nil, err
		}
	}
	collection, err := loadCollection(spec, settings.PinPath)
	if err != nil {
		return nil, err
	}
	f := &FastPath{attacher: attacher{pinPath: settings.PinPath, noTCX: !HasTCX()}, hook: hook, collection: collection}
	if err := f.initialise(settings); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

func newCollection(spec *ebpf.CollectionSpec, pinPath string) (*ebpf.Collection, error) {
	// Only kernels before 5.11 charge maps to this limit, and on those loading fails with a clearer error.
	_ = rlimit.RemoveMemlock()
	collection, err := ebpf.NewCollectionWithOptions(spec, ebpf.CollectionOptions{Maps: ebpf.MapOptions{PinPath: pinPath}})
	if err != nil {
		return nil, fmt.Errorf("the kernel refused the programs (they need CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN, and are tested on Linux 6.1 and later): %w", err)
	}
	return collection, nil
}

func specFor(settings model.FastPathSettings, hook Hook) (*ebpf.CollectionSpec, error) {
	if n := settings.MaxFlows; n < 2 || n&(n-1) != 0 {
		return nil, fmt.Errorf("the flow cache cannot have %d entries; choose a power of two", n)
	}
	spec, err := bpf.LoadShunt()
	if err != nil {
		return nil, err
	}
	for name := range spec.Programs {
		native := name == bpf.ShuntProgShuntNative && hook == TC && settings.UplinkXDP
		if !native && !slices.Contains(hook.programs(), name) {
			delete(spec.Programs, name)
		}
	}
	for name, m := range spec.Maps {
		if isPinned(name) {
			m.Pinning = ebpf.PinByName
		}
	}
	return spec, complete(spec, settings.MaxFlows, bucketsFor(settings.MaxConnections))
}

// complete does to the programs what C cannot say: it sizes the tables, and binds each ONLY_VALUE to its map.
func complete(spec *ebpf.CollectionSpec, flows, buckets uint32) error {
	const onlyValue = ".data."
	for _, program := range spec.Programs {
		for i, instruction := range program.Instructions {
			if name, found := strings.CutPrefix(instruction.Reference(), onlyValue); found {
				program.Instructions[i] = instruction.WithReference(name)
			}
		}
	}
	for name, variable := range spec.Variables {
		if strings.HasPrefix(variable.SectionName, onlyValue) {
			delete(spec.Maps, variable.SectionName)
			delete(spec.Variables, name)
		}
	}
	spec.Maps[bpf.ShuntMapFlows].MaxEntries = flows
	spec.Maps[bpf.ShuntMapStreams].MaxEntries = streamsFor(flows)
	spec.Maps[bpf.ShuntMapStreamRuns].MaxEntries = streamsFor(flows) / streamRun
	spec.Maps[bpf.ShuntMapTranslations].MaxEntries = streamsFor(flows)
	spec.Maps[bpf.ShuntMapConnections].MaxEntries = buckets
	spec.Maps[bpf.ShuntMapDueBuckets].MaxEntries = 2 * buckets / uint32(len(bpf.ShuntDue{}.Bucket))
	return errors.Join(spec.Variables[bpf.ShuntVarFlowMask].Set(flows-1), spec.Variables[bpf.ShuntVarStreamMask].Set(streamsFor(flows)-1),
		spec.Variables[bpf.ShuntVarTranslationMask].Set(streamsFor(flows)-1), spec.Variables[bpf.ShuntVarBucketMask].Set(buckets-1))
}

func (f *FastPath) initialise(settings model.FastPathSettings) error {
	if err := f.collection.Maps[bpf.ShuntMapNode].Lookup(only, &f.node); err != nil {
		return fmt.Errorf("read the map %s: %w", bpf.ShuntMapNode, err)
	}
	if f.node.Seed == 0 {
		if err := binary.Read(rand.Reader, binary.NativeEndian, &f.node.Seed); err != nil {
			return err
		}
	}
	tick, err := tickLength()
	if err != nil {
		return err
	}
	f.node.LeaseJiffies, f.node.UdpYouthJiffies = uint32(settings.Lease/tick), uint32(udpYouth/tick)
	f.node.DecapsulatesSegmented = decapsulatesSegmented()
	if err := errors.Join(f.writeNode(), f.sharePrograms(), f.collection.Maps[bpf.ShuntMapBuild].Put(only, bpf.Digest())); err != nil {
		return err
	}
	f.build, err = checkBuild(f.pinPath)
	return err
}

// sharePrograms fills the map of the programs that others go on to.
func (f *FastPath) sharePrograms() error {
	for name, index := range map[string]bpf.ShuntSharedProgram{
		bpf.ShuntProgShuntPort:      bpf.ShuntSharedProgramPROGRAM_PORT,
		bpf.ShuntProgShuntRouterIn:  bpf.ShuntSharedProgramPROGRAM_ROUTER_IN,
		bpf.ShuntProgShuntWatchIn:   bpf.ShuntSharedProgramPROGRAM_ROUTER_IN,
		bpf.ShuntProgShuntRouterOut: bpf.ShuntSharedProgramPROGRAM_ROUTER_OUT,
		bpf.ShuntProgShuntWatchOut:  bpf.ShuntSharedProgramPROGRAM_ROUTER_OUT,
		bpf.ShuntProgShuntImport:    bpf.ShuntSharedProgramPROGRAM_IMPORT,
		bpf.ShuntProgShuntLimitIn:   bpf.ShuntSharedProgramPROGRAM_LIMIT_IN,
		bpf.ShuntProgShuntLimitOut:  bpf.ShuntSharedProgramPROGRAM_LIMIT_OUT,
	} {
		if program := f.collection.Programs[name]; program != nil {
			if err := f.collection.Maps[bpf.ShuntMapPrograms].Put(index, program); err != nil {
				return fmt.Errorf("write the map %s: %w", bpf.ShuntMapPrograms, err)
			}
		}
	}
	return nil
}

func (f *FastPath) writeNode() error {
	if err := f.collection.Maps[bpf.ShuntMapNode].Put(only, f.node); err != nil {
		return fmt.Errorf("write the map %s: %w", bpf.ShuntMapNode, err)
	}
	return nil
}

// Close lets go of the programs and maps. They stay pinned and attached.
func (f *FastPath) Close() { f.collection.Close() }

// Hook returns the kind of input hook.
func (f *FastPath) Hook() Hook { return f.hook }

// KillSwitch returns the state of the kill switch.
func (f *FastPath) KillSwitch() (KillSwitch, error) {
	return readKillSwitch(f.collection.Maps[bpf.ShuntMapKillSwitch])
}

// CheckPins fails if the pins have been removed or replaced, so that the kill switch no longer reaches the programs.
func (f *FastPath) CheckPins() error {
	build, err := checkBuild(f.pinPath)
	if err != nil {
		return err
	}
	if build != f.build {
		return errors.New("the pinned maps have been replaced")
	}
	return f.checkEveryPin()
}

// SetOverloaded says whether OVS is losing upcalls. While it is, leases are renewed often enough to keep their flows in
// its cache.
func (f *FastPath) SetOverloaded(overloaded bool) error {
	if err := f.collection.Maps[bpf.ShuntMapOverload].Put(only, bpf.ShuntOverload{LosingUpcalls: overloaded}); err != nil {
		return fmt.Errorf("write the map %s: %w", bpf.ShuntMapOverload, err)
	}
	return nil
}

// Tally returns what has come from the port in a slot.
func (f *FastPath) Tally(slot maps.Slot) maps.Tally {
	return readTally(f.collection.Maps[bpf.ShuntMapTallies], slot)
}

// Counters returns what has been counted since the maps were made.
func (f *FastPath) Counters() (maps.Counters, error) {
	var perCPU []bpf.ShuntCounters
	if err := f.collection.Maps[bpf.ShuntMapCounters].Lookup(only, &perCPU); err != nil {
		return maps.Counters{}, fmt.Errorf("read the fast path's counters: %w", err)
	}
	return maps.DecodeCounters(perCPU), nil
}
