"""The same four trivial ops on Roundhouse and on Ray Serve, and one trivial step on LitServe: see `pipelines.py`.

Roundhouse loads this file. The peers run it, with their name and a port as its arguments.
"""

import sys


def first(request):
    return {"n": request["n"] + 1}


def left(values):
    return {"left": values["n"] * 2}


def right(values):
    return {"right": values["n"] * 3}


def last(left, right):
    return {**left, **right}


def roundhouse():
    from roundhouse.pipeline import Pipeline, ReadOp, op

    top = op(ReadOp())(first)
    Pipeline("diamond", op(op(top)(left), op(top)(right))(last))
    for length in (1, 41):
        step = ReadOp()
        for index in range(length):
            step = op(step, name=f"step{index}")(first)
        Pipeline(f"chain{length}", step)


def litserve(port):
    import litserve
    from litserve_step import Step

    server = litserve.LitServer(Step(api_path="/pipelines/diamond"), accelerator="cpu")
    server.run(host="127.0.0.1", port=port, log_level="warning", generate_client_file=False)


def ray(port, folded=False):
    """Each op is a deployment, as each scales by itself on Roundhouse; or the first is `folded` into the ingress."""
    import ray
    from ray import serve

    deployment = serve.deployment(
        ray_actor_options={"num_cpus": 0}, max_ongoing_requests=64, logging_config={"enable_access_log": False}
    )

    @deployment
    class Step:
        def __init__(self, function):
            self.function = function

        async def __call__(self, *inputs):
            return self.function(*inputs)

    @deployment
    class Diamond:
        def __init__(self, left, right, last, first=None):
            self.left, self.right, self.last, self.first = left, right, last, first

        async def __call__(self, request):
            values = await request.json()
            top = first(values) if folded else await self.first.remote(values)
            return await self.last.remote(self.left.remote(top), self.right.remote(top))

    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    steps = (Step.options(name=each.__name__).bind(each) for each in (left, right, last, first)[: 4 - folded])
    serve.run(Diamond.bind(*steps), route_prefix="/pipelines/diamond", blocking=True)


def ray_folded(port):
    ray(port, folded=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]))
elif __name__ == "roundhouse_pipeline":
    roundhouse()
