"""Runs ahead of neutron-server, and has it print when it began and finished each RPC call."""

import os
import time

import neutron.cmd.eventlet  # Patches the standard library, which must come before oslo.messaging is loaded.
from oslo_messaging.rpc.dispatcher import RPCDispatcher


def timed(dispatch):
    def wrapper(self, incoming):
        began = time.time_ns()
        try:
            return dispatch(self, incoming)
        finally:
            os.write(1, f"served {began} {time.time_ns()} {incoming.message.get('method')}\n".encode())

    return wrapper


RPCDispatcher.dispatch = timed(RPCDispatcher.dispatch)
