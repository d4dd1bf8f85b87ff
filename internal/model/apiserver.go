package model

import "net/netip"

// SetAPIServers gives the addresses that the source connects to.
func (u *Update) SetAPIServers(addresses []netip.AddrPort) { u.apiServers = addresses }

// APIServers returns what SetAPIServers last gave, in both families.
func (s Snapshot) APIServers() []netip.AddrPort { return s.apiServers }
