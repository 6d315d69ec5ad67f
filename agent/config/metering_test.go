package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestNotifications(t *testing.T) {
	const broker = "[DEFAULT]\ntransport_url = rabbit://rpc/\n"
	for want, files := range map[string][]string{
		"{[] [notifications]} rabbit://rpc/": {"[oslo_messaging_notifications]\ndriver = noop"},
		"{[messagingv2 log messaging] [a b]} rabbit://rpc/": {
			"[oslo_messaging_notifications]\ndriver = messagingv2\ndriver = log\ntopics = a,b", "[DEFAULT]\nnotification_driver = messaging",
		},
		"{[log] [notifications]} rabbit://other/": {"[oslo_messaging_notifications]\ndriver = log\ntransport_url = rabbit://other/"},
	} {
		settings, rpc, err := load(t, append(files, broker)...).Notifications()
		if got := fmt.Sprint(settings, " ", string(rpc.TransportURL)); got != want || err != nil {
			t.Errorf("got %s (%v), want %s", got, err, want)
		}
	}
	if _, _, err := load(t, broker+"[oslo_messaging_notifications]\ndriver = routing").Notifications(); !strings.Contains(fmt.Sprint(err), `"routing" is not`) {
		t.Errorf("routing: %v", err)
	}
}

func TestMeteringDriver(t *testing.T) {
	for driver, counting := range map[string]bool{"iptables": true, iptablesMetering: true, "noop": false} {
		c := load(t, "[DEFAULT]\ndriver = "+driver)
		if got, err := c.Metering(); err != nil || got.Counting != counting || (len(c.Warnings()) == 0) != counting {
			t.Errorf("%s: %+v, %v, %q", driver, got, err, c.Warnings())
		}
	}
	if _, err := load(t, "[DEFAULT]\ndriver = other").Metering(); !strings.Contains(fmt.Sprint(err), `"other" is not`) {
		t.Errorf("another driver: %v", err)
	}
}
