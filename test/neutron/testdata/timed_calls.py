"""Runs ahead of neutron-server, and has it print when it began and finished each RPC call."""

import os
import sys
import time
from importlib.machinery import PathFinder


def timed(dispatch):
    def wrapper(self, incoming):
        began = time.time_ns()
        try:
            return dispatch(self, incoming)
        finally:
            os.write(1, f"served {began} {time.time_ns()} {incoming.message.get('method')}\n".encode())

    return wrapper


class DispatcherFinder:
    """Waits for the server to import oslo.messaging, since some releases must patch the standard library first."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "oslo_messaging.rpc.dispatcher":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_wrap(module):
            execute(module)
            module.RPCDispatcher.dispatch = timed(module.RPCDispatcher.dispatch)

        spec.loader.exec_module = execute_and_wrap
        return spec


sys.meta_path.insert(0, DispatcherFinder)
