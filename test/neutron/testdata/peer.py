"""The other end of an RPC test, on the real oslo.messaging.

peer.py CONFIG serve TOPIC SERVER         serves until it is killed
peer.py CONFIG call TOPIC SERVER METHOD   prints the result, or the exception's class and text
peer.py CONFIG fanout TOPIC "" TEXT       has every server of the topic echo the text
"""
import os
import sys
import threading

import oslo_messaging
from oslo_config import cfg


class Endpoint:
    def echo(self, context, text):
        print("heard", text, flush=True)
        return text

    def hang(self, context):
        threading.Event().wait()


config, verb, topic, server, *method = sys.argv[1:]
cfg.CONF(["--config-file", config])
oslo_messaging.set_transport_defaults("neutron")
transport = oslo_messaging.get_rpc_transport(cfg.CONF)
target = oslo_messaging.Target(topic=topic, server=server)
if verb == "serve":
    oslo_messaging.get_rpc_server(transport, target, [Endpoint()], executor="threading").start()
    print("serving", flush=True)
    threading.Event().wait()
if verb == "fanout":
    oslo_messaging.RPCClient(transport, target, retry=0).prepare(fanout=True).cast({}, "echo", text=method[0])
    os._exit(0)
try:
    print(oslo_messaging.RPCClient(transport, target).call({}, method[0]))
except Exception as error:
    print(type(error).__name__, error)
sys.stdout.flush()
# An orderly exit would wait ten seconds for oslo.messaging's threads.
os._exit(0)
