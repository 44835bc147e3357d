"""A gRPC server with a method of each sort. Messages are plain bytes, and it counts them in memory."""

import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc


class Counter:
    def __init__(self):
        self.numbers = itertools.count(1)
        self.cancelled = threading.Event()
        self.server = grpc.server(ThreadPoolExecutor(8), options=[("grpc.max_receive_message_length", -1)])
        methods = {
            "Echo": grpc.unary_unary_rpc_method_handler(self.echo),
            "Spell": grpc.unary_stream_rpc_method_handler(self.spell),
            "Join": grpc.stream_unary_rpc_method_handler(lambda messages, _: b"".join(messages)),
            "Count": grpc.stream_stream_rpc_method_handler(self.count),
            "TimeLeft": grpc.unary_unary_rpc_method_handler(lambda _, call: b"%f" % call.time_remaining()),
        }
        self.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Counter", methods)])

    def listen(self, *addresses):
        ports = [self.server.add_insecure_port(address) for address in addresses]
        self.server.start()
        return ports[0]

    def echo(self, message, call):
        call.set_trailing_metadata([field for field in call.invocation_metadata() if field[0].startswith("x-")])
        if message == b"fail":
            call.abort(grpc.StatusCode.OUT_OF_RANGE, "As asked: ü")
        return message

    def spell(self, message, _):
        return (bytes([letter]) for letter in message)

    def count(self, messages, call):
        call.add_callback(self.cancelled.set)
        return (b"%d" % next(self.numbers) for _ in messages)


if __name__ == "__main__":
    counter = Counter()
    counter.listen(f"0.0.0.0:{os.environ['PORT']}", "127.0.0.1:3000")  # In a sandbox.
    counter.server.wait_for_termination()
