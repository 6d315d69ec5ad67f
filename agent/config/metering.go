package config

import (
	"path/filepath"
	"slices"
	"strings"
	"time"

	"shunt/agent/model"
)

const (
	notifications = "oslo_messaging_notifications"

	iptablesMetering = "neutron.services.metering.drivers.iptables.iptables_driver.IptablesMeteringDriver"
	noopMetering     = "neutron.services.metering.drivers.noop.noop_driver.NoopMeteringDriver"
)

var meteringOptions = []group{
	{defaultSection, meteringOnly, []definition{
		{"driver", text, noopMetering, supported, "`iptables`, `noop` or their class paths. With a topology the default is `iptables`"},
		{"measure_interval", integer, "30", supported, "The rules are also repaired at each measurement"},
		{"report_interval", integer, "300", supported, ""},
		{"granular_traffic_data", boolean, "false", supported, ""},
	}},
	{notifications, meteringOnly, []definition{
		{"driver", list, "", supported, "`messagingv2`, `messaging`, `log` or `noop`, on a line each. With a topology, reports are always logged"},
		{"transport_url", secret, none, supported, "By default that of `[DEFAULT]`"},
		{"topics", list, "notifications", supported, ""},
		{"retry", integer, "-1", noEffect, "A report is kept until it has been delivered"},
	}},
}

// notificationDrivers may be given several times, each adding a value, and so may vpnDriver.
var notificationDrivers = key{notifications, "driver"}

func isRepeatable(k key) bool {
	return k == vpnDriver || k == notificationDrivers || slices.Contains(deprecatedNames[notificationDrivers], k)
}

// MeterByDefault is for a topology, whose labels are there to count.
func (c *Config) MeterByDefault() { c.defaults[key{defaultSection, "driver"}] = "iptables" }

// MeteringMonitoring returns the metering agent's Monitoring.
func (c *Config) MeteringMonitoring() (Monitoring, error) {
	return c.monitoring("metering_metrics_address")
}

// Metering returns the settings of the metering agent. The defaults are the stock agent's.
func (c *Config) Metering() (model.MeteringSettings, error) {
	r := c.reader()
	option := func(name string) option { return r.option(defaultSection, name) }
	driver := option("driver")
	settings := model.MeteringSettings{
		Host: r.host(), Driver: driver.text,
		MeasureInterval: option("measure_interval").seconds(100*time.Millisecond, forever),
		ReportInterval:  option("report_interval").seconds(0, forever),
		SyncInterval:    option("periodic_interval").seconds(0, forever),
		Granular:        option("granular_traffic_data").boolean(),
		LedgerPath:      filepath.Join(option("state_path").path(), "shunt-metering.json"),
	}
	switch driver.text {
	case "iptables", iptablesMetering:
		settings.Counting = true
	case "noop", noopMetering:
		driver.warn("is the one that counts nothing; set it to iptables")
	default:
		driver.reject(driver.text, "a metering driver that Shunt implements: iptables or noop")
	}
	return settings, r.err()
}

// Notifications returns where notifications go, and how their broker is reached.
func (c *Config) Notifications() (settings model.NotificationSettings, broker RPC, err error) {
	r := c.reader()
	drivers, topics := r.option(notifications, "driver"), r.option(notifications, "topics")
	for _, name := range drivers.entries() {
		switch driver := model.NotificationDriver(name); driver {
		case model.NotifyMessaging, model.NotifyMessagingV2, model.NotifyLog:
			if !slices.Contains(settings.Drivers, driver) {
				settings.Drivers = append(settings.Drivers, driver)
			}
		case "noop", "test":
		default:
			drivers.reject(name, "a notification driver that Shunt implements: messagingv2, messaging, log or noop")
		}
	}
	settings.Topics = topics.entries()
	if slices.ContainsFunc(settings.Topics, func(topic string) bool { return len(topic) > maxQueueOwner || strings.Contains(topic, "\n") }) {
		topics.fail("each must be on one line, and have at most %d characters", maxQueueOwner)
	}
	if settings.Drivers == nil {
		drivers.warn("names none that sends, so the traffic that is counted is reported nowhere; set it to messagingv2")
	}
	section := notifications
	if r.option(notifications, "transport_url").text == "" {
		section = defaultSection
	}
	broker = r.rpc(section)
	return settings, broker, r.err()
}
