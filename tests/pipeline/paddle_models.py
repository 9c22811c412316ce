"""Run with the real Paddle on the path: exports small models into a folder, and prints what its own predictor gives.

The classifier is saved as this Paddle saves by default. Paddle 2 also saves a detector, whose boxes have a `lod`, and a
model that takes sequences; both as Paddle Serving lays them out.
"""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import inference, static

folder, inputs = Path(sys.argv[1]), dict(np.load(sys.argv[2]))
paddle.seed(0)


def predicted(config, **feed):
    config.disable_glog_info()
    config.switch_ir_optim(False)
    predictor = inference.create_predictor(config)
    for name, (value, lod) in zip(predictor.get_input_names(), feed.values(), strict=True):
        (handle := predictor.get_input_handle(name)).copy_from_cpu(value)
        if lod:
            handle.set_lod([lod])
    predictor.run()
    handle = predictor.get_output_handle(predictor.get_output_names()[0])
    return {"values": handle.copy_to_cpu().tolist(), "lod": handle.lod()}


def describe(name, feed, fetch):
    (folder / name / "serving_server_conf.prototxt").write_text(f"feed_var {{ {feed} }}\nfetch_var {{ {fetch} }}\n")


def classifier():
    layers = paddle.nn
    net = layers.Sequential(
        layers.Conv2D(3, 4, 3), layers.ReLU(), layers.Flatten(), layers.Linear(784, 5), layers.Softmax()
    )
    net.eval()
    paddle.jit.save(
        net, str(stem := folder / "classifier" / "inference"), [static.InputSpec([None, 3, 16, 16], name="x")]
    )
    [program] = (each for each in (f"{stem}.json", f"{stem}.pdmodel") if Path(each).exists())
    config = inference.Config(program, f"{stem}.pdiparams")
    output = inference.create_predictor(inference.Config(config)).get_output_names()[0]
    describe("classifier", 'name: "x" alias_name: "image" feed_type: 1', f'name: "{output}" alias_name: "prediction"')
    return predicted(config, x=(inputs["images"], None))


def saved(name, feed, fetch):
    (executor := static.Executor()).run(static.default_startup_program())
    static.save_inference_model(str(folder / name / "it"), [feed], [fetch], executor)
    model = (folder / name / "it.pdmodel").rename(folder / name / "__model__")
    return inference.Config(str(model), str((folder / name / "it.pdiparams").rename(folder / name / "__params__")))


def detector():
    image = static.data("image", [None, 3, 16, 16])
    cells = static.nn.conv2d(image, 7, 4, stride=4).reshape([0, 7, 16])
    corners = paddle.nn.functional.sigmoid(cells[:, :4]).transpose([0, 2, 1])
    boxes = paddle.concat([corners[:, :, :2] * 8, 8 + corners[:, :, 2:] * 8], 2)
    block = static.default_main_program().global_block()
    found = block.create_var(name="nms", dtype="float32", lod_level=1)
    settings = {"background_label": -1, "score_threshold": 0.9, "nms_top_k": 16, "keep_top_k": 50, "nms_threshold": 0.5}
    scores = paddle.nn.functional.sigmoid(cells[:, 4:])
    block.append_op(
        type="multiclass_nms", inputs={"BBoxes": boxes, "Scores": scores}, outputs={"Out": found}, attrs=settings
    )
    config = saved("detector", image, found)
    output = inference.create_predictor(inference.Config(config)).get_output_names()[0]
    describe(
        "detector",
        'name: "image" alias_name: "image" feed_type: 1',
        f'name: "{output}" alias_name: "boxes" is_lod_tensor: true',
    )
    return predicted(config, image=(inputs["images"], None))


def sequences():
    words = static.data("words", [None, 1], "int64", lod_level=1)
    total = static.nn.sequence_pool(static.nn.embedding(words, [10, 3]), "sum")
    answer = predicted(saved("sequences", words, total), words=(np.arange(6).reshape(-1, 1), [0, 1, 4, 6]))
    (folder / "sequences" / "__params__").unlink()  # the oldest models have a file for each weight
    weights = static.default_main_program().all_parameters()
    static.io.save_vars(static.Executor(), str(folder / "sequences"), vars=weights)
    return answer


answers = {"classifier": classifier()}
if paddle.__version__.startswith("2"):
    paddle.enable_static()
    for make in (detector, sequences):
        with static.program_guard(static.Program(), static.Program()):
            answers[make.__name__] = make()
(folder / "answers.json").write_text(json.dumps(answers))
