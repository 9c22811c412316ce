"""Paddle's own generated stubs, in a process of their own: they need protobuf's pure-Python back end.

`call ROOT ADDRESS` sends the JSON requests of standard input to a pipeline. `serve ROOT` is a model that doubles `x`,
and `serve_brpc ROOT` the same by brpc.
"""

import json
import socketserver
import struct
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from google.protobuf import json_format

for name in ("", ".pipeline", ".pipeline.proto", ".proto"):  # their own __init__ files import all of Paddle
    package = sys.modules[f"paddle_serving_server{name}"] = types.ModuleType(f"paddle_serving_server{name}")
    package.__path__ = [f"{sys.argv[2]}/paddle_serving_server{name.replace('.', '/')}"]

CONFIG = """
feed_var { name: "a" alias_name: "x" is_lod_tensor: false feed_type: 1 shape: 2 }
fetch_var { name: "b" alias_name: "y" is_lod_tensor: false fetch_type: 1 shape: 2 }
"""


def call():
    from paddle_serving_server.pipeline.proto import pipeline_service_pb2, pipeline_service_pb2_grpc

    stub = pipeline_service_pb2_grpc.PipelineServiceStub(grpc.insecure_channel(sys.argv[3]))
    for request in json.load(sys.stdin):
        response = stub.inference(json_format.ParseDict(request, pipeline_service_pb2.Request()), timeout=60)
        print(json.dumps([response.err_no, dict(zip(response.key, response.value, strict=True))]))


def serve():
    sys.path.append(f"{sys.argv[2]}/paddle_serving_server/proto")  # as their package does
    import multi_lang_general_model_service_pb2 as messages
    import multi_lang_general_model_service_pb2_grpc as stubs

    class Doubler(stubs.MultiLangGeneralModelServiceServicer):
        def GetClientConfig(self, request, context):
            return messages.GetClientConfigResponse(client_config_str=CONFIG)

        def Inference(self, request, context):
            assert (request.feed_var_names, request.fetch_var_names, request.is_python) == (["x"], ["y"], True)
            [x] = request.insts[0].tensor_array
            y = messages.Tensor(data=(2 * np.frombuffer(x.data, np.float32)).tobytes(), shape=list(x.shape))
            return messages.InferenceResponse(
                err_code=0, outputs=[messages.ModelOutput(insts=[messages.FetchInst(tensor_array=[y])])]
            )

    server = grpc.server(ThreadPoolExecutor(2))
    stubs.add_MultiLangGeneralModelServiceServicer_to_server(Doubler(), server)
    print(server.add_insecure_port("127.0.0.1:0"), flush=True)
    server.start()
    sys.stdin.read()


def serve_brpc():
    sys.path.append(f"{sys.argv[2]}/paddle_serving_server/proto")
    import general_model_service_pb2 as messages

    class Doubler(socketserver.StreamRequestHandler):
        def handle(self):
            while start := self.rfile.read(12):
                _, size, head_size = struct.unpack(">4sII", start)
                assert b".GeneralModelService\x12\tinference" in self.rfile.read(head_size)
                request = messages.Request.FromString(self.rfile.read(size - head_size))
                [x] = request.tensor
                assert (x.name, x.alias_name, x.elem_type, request.fetch_var_names) == ("a", "x", 1, ["y"])
                y = {"float_data": [2 * each for each in x.float_data], "shape": x.shape, "lod": [0, 1], "elem_type": 1}
                body = messages.Response(outputs=[{"tensor": [y]}]).SerializeToString()
                head = b"\x12\x00" if any(x.float_data) else b"\x12\r\x08\xeb\x07\x12\x08no zeros"
                self.wfile.write(struct.pack(">4sII", b"PRPC", len(head + body), len(head)) + head + body)

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Doubler)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_address[1], flush=True)
    sys.stdin.read()


globals()[sys.argv[1]]()
