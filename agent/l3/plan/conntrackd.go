package plan

import (
	"fmt"

	"shunt/agent/model"
)

// maxSocketPath is the longest path that a Unix socket can have.
const maxSocketPath = 107

// conntrackd configures the daemon to write what it hears straight into the kernel. A backup then has every connection
// before it takes over, even with no agent running. Were they committed afterwards, a packet that came first would be
// answered with a reset.
func (v *VRRP) conntrackd(vrrp *model.VRRP, settings *model.ConntrackdSettings) error {
	if len(v.ConntrackdSocket) > maxSocketPath {
		return fmt.Errorf("conntrackd's socket %s is longer than %d bytes; shorten ha_confs_path", v.ConntrackdSocket, maxSocketPath)
	}
	v.Conntrackd.Args = []string{"-d", "-C", v.Conntrackd.ConfigFile}
	v.Conntrackd.Config = fmt.Sprintf(`General {
    HashSize %[1]d
    HashLimit %[2]d
    Syslog on
    LockFile %[3]s
    UNIX {
        Path %[4]s
        Backlog %[5]d
    }
    NetlinkBufferSize %[6]d
    NetlinkBufferSizeMaxGrowth %[7]d
    Filter From Userspace {
        Address Ignore {
            IPv4_address 127.0.0.1
            IPv6_address ::1
            IPv4_address %[8]s
            IPv4_address %[9]s
            IPv4_address 224.0.0.0/4
        }
    }
}
Sync {
    Mode FTFW {
        DisableExternalCache on
        StartupResync on
    }
    Multicast Default {
        IPv4_address %[10]s
        IPv4_interface %[8]s
        Group %[11]d
        Interface %[12]s
        SndSocketBuffer %[13]d
        RcvSocketBuffer %[14]d
        Checksum on
    }
}
`, settings.HashSize, settings.HashLimit, v.ConntrackdLock, v.ConntrackdSocket, settings.UnixBacklog,
		settings.EventBuffer, settings.MaxEventBuffer, firstIPv4(vrrp.Port.Addresses), v.Address,
		settings.Multicast, int(settings.BasePort)+int(vrrp.ID), vrrp.Device(), settings.SendBuffer, settings.ReceiveBuffer)
	return nil
}
