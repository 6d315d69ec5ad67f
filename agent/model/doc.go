// Package model holds the desired state of a node as plain data: networks, ports, security groups and routers.
//
// Sources turn wire formats into these types, and compilers turn them into flows, rules and map entries. A value
// that has been handed to another goroutine is never changed again; a source sends a new one instead.
package model
