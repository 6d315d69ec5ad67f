package model

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"time"
)

// VPNSettings says how routers run strongSwan.
type VPNSettings struct {
	// ConfigDir has a folder for each router that runs it.
	ConfigDir string
	// DefaultsDir holds strongSwan's own settings. Each daemon starts with a copy.
	DefaultsDir string
	// StatusInterval is the longest time between two looks at a router's tunnels.
	StatusInterval time.Duration
}

// VPNConnectionID names a site-to-site connection.
type VPNConnectionID string

// VPNServiceID names the service that a connection belongs to.
type VPNServiceID string

// VPNConnection is an IPsec tunnel between subnets behind a router and those behind a peer.
type VPNConnection struct {
	ID      VPNConnectionID
	Name    Name
	Service VPNServiceID
	// AdminUp is false if the connection or its service is down.
	AdminUp bool
	// Fault says why the connection cannot be built, if it cannot. Its subnets are valid all the same.
	Fault string

	Local, Peer VPNEnd
	Key         Secret
	// Passive leaves it to the peer, or to traffic, to bring the tunnel up.
	Passive bool
	IKE     IKEPolicy
	IPsec   IPsecPolicy
	DPD     DeadPeerDetection
}

// VPNEnd is one side of a connection.
type VPNEnd struct {
	Address netip.Addr
	// ID is an IP address, or a name that begins with @. If it is empty, Address is taken.
	ID      string
	Subnets []netip.Prefix
}

// Identity returns what this side calls itself in IKE.
func (e VPNEnd) Identity() string { return cmp.Or(e.ID, e.Address.String()) }

// VPNProposal has the algorithms of a security association, named as in Neutron's API.
type VPNProposal struct {
	Encryption, Integrity, Group string
	Lifetime                     time.Duration
}

// IKEPolicy shapes the association over which keys are exchanged.
type IKEPolicy struct {
	VPNProposal
	// Version is 1 or 2.
	Version    int
	Aggressive bool
}

// IPsecPolicy shapes the associations that carry the traffic.
type IPsecPolicy struct {
	VPNProposal
	// AH only authenticates packets, where ESP would encrypt them too.
	AH, Transport bool
}

// DeadPeerDetection says when a silent peer is given up, and what happens then.
type DeadPeerDetection struct {
	// Action is named as in Neutron's API.
	Action            string
	Interval, Timeout time.Duration
}

var (
	vpnName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$`)
	// An identity is written without quotes into two files of different syntax. These characters are text in both.
	vpnIdentity = regexp.MustCompile(`^([0-9A-Fa-f:.]{2,45}|@#[0-9A-Fa-f]{1,255}|@[A-Za-z0-9_.@:+/*%,~-]{1,255})$`)

	vpnEncryption = regexp.MustCompile(`^(3des|aes-(128|192|256)(-ctr|-[cg]cm-(8|12|16))?)$`)
	vpnIntegrity  = regexp.MustCompile(`^(sha(1|256|384|512)|aes-(xcbc|cmac))$`)
	vpnGroup      = regexp.MustCompile(`^group(2|5|1[4-9]|2[0-9]|3[01])$`)
	dpdActions    = []string{"hold", "clear", "restart", "restart-by-peer", "disabled"}
)

// Check says why the connection cannot be written into a daemon's files, if it cannot. The error never holds the key.
func (c *VPNConnection) Check() error {
	switch {
	case c.Fault != "":
		return errors.New(c.Fault)
	case !vpnName.MatchString(string(c.ID)):
		return errors.New("its name is not 1 to 64 letters, digits, dots, dashes and underscores")
	case c.Key == "":
		return errors.New("its pre-shared key is empty")
	case !c.Peer.Address.IsValid() || c.Peer.Address.Zone() != "":
		return errors.New("its peer has no valid address")
	case !c.Local.Address.IsValid() || c.Local.Address.Zone() != "" || c.Local.Address.Is4() != c.Peer.Address.Is4():
		return fmt.Errorf("the router's gateway has no IPv%d address", FamilyOf(c.Peer.Address))
	case len(c.Paths()) == 0:
		return errors.New("it needs a local and a peer subnet of one IP version")
	case c.IKE.Version != 1 && c.IKE.Version != 2:
		return errors.New("its IKE version is neither v1 nor v2")
	case !slices.Contains(dpdActions, c.DPD.Action):
		return fmt.Errorf("the DPD action %.32q is none of %s", c.DPD.Action, strings.Join(dpdActions, ", "))
	case c.DPD.Interval < 0 || c.DPD.Timeout < 0:
		return errors.New("its DPD interval and timeout must not be negative")
	}
	for _, id := range []string{c.Local.Identity(), c.Peer.Identity()} {
		if !vpnIdentity.MatchString(id) {
			return fmt.Errorf("the identity %.64q is neither an IP address nor a name of letters, digits and _.@:+/*%%,~-", id)
		}
	}
	return cmp.Or(c.IKE.check("IKE"), c.IPsec.check("IPsec"))
}

func (p VPNProposal) check(policy string) error {
	switch {
	case !vpnEncryption.MatchString(p.Encryption):
		return fmt.Errorf("its %s policy has the unknown encryption algorithm %.32q", policy, p.Encryption)
	case !vpnIntegrity.MatchString(p.Integrity):
		return fmt.Errorf("its %s policy has the unknown authentication algorithm %.32q", policy, p.Integrity)
	case !vpnGroup.MatchString(p.Group):
		return fmt.Errorf("its %s policy has the unknown PFS group %.32q", policy, p.Group)
	case p.Lifetime < time.Minute:
		return fmt.Errorf("its %s policy has a lifetime under 60 seconds", policy)
	}
	return nil
}

// VPNPath is traffic that a connection covers, in both directions.
type VPNPath struct{ Local, Peer netip.Prefix }

// Paths pairs each local subnet with each of the peer's that has the same IP version.
func (c *VPNConnection) Paths() (paths []VPNPath) {
	for _, local := range c.Local.Subnets {
		for _, peer := range c.Peer.Subnets {
			if local.Addr().Is4() == peer.Addr().Is4() {
				paths = append(paths, VPNPath{local.Masked(), peer.Masked()})
			}
		}
	}
	return paths
}

// VPNPaths returns what the router may forward only through a tunnel. While any connection is up that is the traffic of
// all, because the stock agent goes on encrypting for one that is down.
func (r *Router) VPNPaths() (paths []VPNPath) {
	if !slices.ContainsFunc(r.VPNConnections, func(c VPNConnection) bool { return c.AdminUp }) {
		return nil
	}
	for _, c := range r.VPNConnections {
		paths = append(paths, c.Paths()...)
	}
	slices.SortFunc(paths, func(a, b VPNPath) int { return cmp.Or(a.Local.Compare(b.Local), a.Peer.Compare(b.Peer)) })
	return slices.Compact(paths)
}

// VPNStatus says whether a connection's tunnel is up.
type VPNStatus string

// The statuses, spelt as Neutron spells them.
const (
	VPNActive VPNStatus = "ACTIVE"
	VPNDown   VPNStatus = "DOWN"
	VPNError  VPNStatus = "ERROR"
)

// VPNState is what the node knows of one connection.
type VPNState struct {
	ID      VPNConnectionID
	Service VPNServiceID
	Status  VPNStatus
	// Loaded says that a daemon runs and has the connection, which makes its service active.
	Loaded bool
}

// IPsecConnection is one connection as strongSwan is to have it. Its text is safe to write.
type IPsecConnection struct {
	Name string
	// Options are the lines of its section in ipsec.conf, and Secret its line in ipsec.secrets.
	Options []string
	Secret  Secret
	// Initiate brings the tunnel up without waiting for traffic.
	Initiate bool
}
