"""LitServe, with its fast queue and four processes for HTTP."""

import sys

import fastapi
import litserve

from benchmarks.model_servers import protocol


class Embed(litserve.LitAPI):
    def setup(self, device):
        self._embed = protocol.warm_batch_function()

    def decode_request(self, request):
        return protocol.to_arrays(request)

    def batch(self, inputs):
        return inputs

    def predict(self, rows):
        return self._embed(rows)

    def encode_response(self, output):
        return fastapi.Response(protocol.to_json(output), media_type="application/json")


if __name__ == "__main__":
    api = Embed(max_batch_size=64, api_path=protocol.PATH)
    litserve.LitServer(api, devices=1, fast_queue=True).run(
        host="127.0.0.1",
        port=sys.argv[1],
        num_api_servers=4,
        log_level="error",
        generate_client_file=False,
    )
