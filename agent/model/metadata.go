package model

import "net/netip"

// Guest is whoever has sent a request for metadata, as the proxy has seen it.
type Guest struct {
	Proxy MetadataProxy
	// Address is a fixed IP, or an IPv6 link-local address.
	Address netip.Addr
}

// MetadataProxy names the proxy of either a network or a router.
type MetadataProxy struct {
	Network NetworkID
	Router  RouterID
}

// Instance is a VM as Nova knows it. The zero value stands for none.
type Instance struct{ ID, Project string }

// MetadataAgentSettings is the part of the configuration that shapes the metadata agent.
type MetadataAgentSettings struct {
	Host   string
	Socket string
	// SocketMode has its permission bits.
	SocketMode uint32
	Nova       NovaSettings
}

// NovaSettings says how to reach Nova's metadata service.
type NovaSettings struct {
	// Scheme is "http" or "https".
	Scheme, Host string
	Port         uint16
	// Secret signs the instance's ID.
	Secret []byte
	// TLS may be empty. Its certificate is a client's.
	TLS TLSFiles
	// Insecure accepts any certificate of Nova's.
	Insecure bool
}

// DefaultMetadataMetricsAddress is where the metadata agent serves its metrics.
const DefaultMetadataMetricsAddress = "127.0.0.1:19705"
