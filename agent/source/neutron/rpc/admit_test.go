package rpc

import (
	"context"
	"errors"
	"testing"

	"shunt/agent/oslo"
)

func TestOnlyAServerThatLacksZedsTypesIsTakenForOlder(t *testing.T) {
	busy := &oslo.RemoteError{Class: "DBConnectionError"}
	for answer, want := range map[error]error{
		&oslo.RemoteError{Class: "InvalidResourceTypeClass"}: errOldServer,
		busy: busy,
	} {
		c := &Client{Exchange: func(context.Context, oslo.Request, any) error { return answer }}
		if err := c.admitServer(t.Context()); !errors.Is(err, want) {
			t.Errorf("the server raises %v: got %v, want %v", answer, err, want)
		}
	}
}
