package plan

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"shunt/agent/model"
)

// The lines that a port may add, as dnsmasq reads them. A comma within quotes separates nothing. All that follows an
// option's name is its value.
var ownLines = regexp.MustCompile(`^(?:` +
	`host 02:00:00:00:00:02,(?:tag:dhcpv6,)?(?:id:(?:[\w.*:-]*|"(?:[^"\\]|\\.)*"),)?\w[\w.-]*,(?:10\.0\.0\.5|\[fd00::5\])(?:,set:port-vm)?` +
	`|addn_hosts (?:10\.0\.0\.5|fd00::5)\t\w[\w.-]* \w[\w.-]*` +
	`|opts tag:port-vm,(?:(?:tag|vendor|encap|vi-encap):[^,"#]*,)*(?:option6?:[\w-]+|\d+),.*` +
	`|proxy (?:log-tag haproxy-metadata-proxy-|pidfile |http-request set-header X-Neutron-(?:Router|Network)-ID )[\w.-]+` +
	`|proxy http-request del-header X-Neutron-(?:Router|Network)-ID` +
	`|warning .*)$`)

// FuzzTenantText puts a text in each place that a tenant can write, and expects only lines about that tenant's port.
func FuzzTenantText(f *testing.F) {
	for _, text := range []string{
		"", "a\ndhcp-script=/bin/sh", "a\rb", "a\x00b", "a,10.0.0.66", `a",set:port-other,"b`, `a\`, "a b", "a#b", "ignore", "10.0.0.66", "5m",
		"tag:a,66,b,67", "tag:\n,3", "set:a", "id:*", "../a", "a\n    bind :22", "\xff", "\u0085", strings.Repeat("a", 1100) + ",tag:subnet-four,3,10.0.0.66",
		strings.Repeat(`"`, 250), strings.Repeat("é", 255),
	} {
		for place := range uint8(7) {
			f.Add(place, text)
		}
	}
	compile := func(t *testing.T, texts [7]string) *Plan {
		s := newSite()
		s.addIPv6(model.RAStateful)
		s.makeMetadataNetwork(texts[0])
		s.option(model.IPv4, "client-id", texts[1])
		s.option(model.IPv4, texts[2], texts[3])
		s.option(model.IPv6, texts[2], texts[3])
		vm := s.port("vm")
		vm.Addresses[0].Hostname, vm.Addresses[0].FQDN, vm.Device = texts[4], texts[5], texts[6]
		return s.compile(t)
	}
	f.Fuzz(func(t *testing.T, place uint8, text string) {
		texts := [7]string{"router", "id", "67", "boot", "web", "web.example", "instance"}
		before := describe(compile(t, texts))
		texts[int(place)%len(texts)] = text
		plan := compile(t, texts)
		after := describe(plan)
		for _, line := range after {
			if !slices.Contains(before, line) && !ownLines.MatchString(line) {
				t.Errorf("%q has added %q", text, line)
			}
		}
		for _, line := range before {
			if !slices.Contains(after, line) && !ownLines.MatchString(line) {
				t.Errorf("%q has removed %q", text, line)
			}
		}
		files := plan.Servers[0].Files
		if own := strings.Count(files[HostsFile], "02:00:00:00:00:02,"); own < 2 || strings.Count(files[HostsFile], "\n") != 3 {
			t.Errorf("%q has left these hosts:\n%s", text, files[HostsFile])
		}
		for name, file := range files {
			for line := range strings.SplitSeq(file, "\n") {
				if len(line) > maxLine || strings.ContainsAny(line, "\x00\r") {
					t.Errorf("dnsmasq would cut this line of %s: %q", name, line)
				}
			}
		}
		// dnsmasq would take these for a lease time, an address and an order.
		if regexp.MustCompile(`,(?:\d+[smhdw]?|[\d.]+|ignore|infinite),10\.0\.0\.5,set:port-vm\n`).MatchString(files[HostsFile]) {
			t.Errorf("%q is taken for a name", text)
		}
	})
}
