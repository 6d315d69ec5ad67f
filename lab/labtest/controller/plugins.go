package controller

import "strings"

// Plugin is a service plugin that is no part of Neutron itself.
type Plugin struct {
	// Name is for service_plugins, and Provider for service_provider.
	Name, Provider string
}

// Plugins are those that the server runs beside Neutron's own. A file's init function adds each.
var Plugins []Plugin

// pluginOptions returns the rest of the list service_plugins, and the section that names the providers.
func pluginOptions() (names, section string) {
	var list, providers strings.Builder
	for _, plugin := range Plugins {
		list.WriteString("," + plugin.Name)
		if plugin.Provider != "" {
			providers.WriteString("service_provider = " + plugin.Provider + "\n")
		}
	}
	return list.String(), "[service_providers]\n" + providers.String()
}
