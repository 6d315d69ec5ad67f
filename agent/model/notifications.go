package model

import "slices"

// NotificationDriver is a way in which oslo.messaging sends notifications.
type NotificationDriver string

// The drivers that send something.
const (
	NotifyMessaging   NotificationDriver = "messaging"
	NotifyMessagingV2 NotificationDriver = "messagingv2"
	NotifyLog         NotificationDriver = "log"
)

// NotificationSettings say where notifications go.
type NotificationSettings struct {
	Drivers []NotificationDriver
	Topics  []string
}

// NeedBroker reports whether a driver sends to one.
func (s NotificationSettings) NeedBroker() bool {
	return slices.ContainsFunc(s.Drivers, func(d NotificationDriver) bool { return d != NotifyLog })
}
