"""SigLIP's encoder, with the projector of Idefics 3 and SmolVLM, or with Gemma 3's."""

import math
from typing import ClassVar

from roundhouse.core.errors import ModelError
from roundhouse.models.vision.tiling import Grid, Size, Square
from roundhouse.models.vision.tower import Places, Step, Tower, dense
from roundhouse.runtime.architecture import Floats
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.parameters import Norm

_LANCZOS, _BILINEAR = 1, 2
_LONGEST = 4096  # pixels, to which Idefics scales a picture at most


class Siglip(Tower):
    spellings: ClassVar = {
        r"^(model\.)?(vision_tower\.)?(vision_model\.|(?<=vision_tower\.))": "v.",
        r"^v\.(embeddings\.)?(patch|position)_embedding": r"v.\2_embd",
        r"^v\.encoder\.layers": "v.blk",
        r"self_attn\.(q|k|v|out)_proj": r"attn_\1",
        r"attn_output": "attn_out",
        r"layer_norm([12])": r"ln\1",
        r"mlp\.fc1": "ffn_up",
        r"mlp\.fc2": "ffn_down",
        r"^v\.post_layernorm": "v.post_ln",
        r".*connector\.modality_projection\.proj": "mm.model.fc",
        r".*mm_input_projection[._]weight": "mm.input_projection.weight",
        r".*mm_soft_emb_norm": "mm.soft_emb_norm",
    }

    def finish(self, side: int, merge: int, projector: Step) -> None:
        """For tiles of that `side`, in pixels."""
        self._across, self.merge = side // self.patch, merge
        if not merge or self._across % merge or self.shape("v.position_embd.weight") != (self._across**2, self.size):
            raise ModelError("Its tiles, patches and positions do not fit each other.")
        self.tokens = (self._across // merge) ** 2
        self.build([*map(self.block, range(self.count)), self.last_norm()], projector)

    def positions(self, places: Places) -> Floats:
        return self.table.take(places[:, 0] * self._across + places[:, 1], 0)


class Idefics3(Siglip):
    marker = "<image>"
    tiling: Grid

    def __init__(self, whole: Config, processor: Config, checkpoint: Checkpoint, width: int) -> None:
        usual = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16}
        config = whole.section("vision_config").with_defaults(**usual, patch_size=32)
        super().__init__(config, processor.with_defaults(resample=_LANCZOS), checkpoint, width)
        side, merge = processor.section("max_image_size").count("longest_edge", 364), whole.count("scale_factor", 2)
        longest = processor.section("size").count("longest_edge", 4 * 364, most=_LONGEST)
        self.tiling = Grid(side, self.resample, longest, processor.flag("do_image_splitting", True))
        linear = dense("mm.model.fc", self.size * merge**2, width, bias=False)
        self.finish(side, merge, Step([linear], lambda ops, xs: ops.linear(xs[0], linear)))

    def text(self, size: Size) -> str:
        (across, down), edge = self.tiling.counts(size), "<fake_token_around_image>"
        rows = (
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{self.marker}" for column in range(across)) + "\n"
            for row in range(down)
        )
        return ("".join(rows) + "\n") * (across * down > 1) + f"{edge}<global-img>{self.marker}{edge}"


class Gemma3(Siglip):
    marker = "<start_of_image>"
    around = (marker, "<end_of_image>")
    filler, bidirectional, pools = 0, True, True  # its GGUF files lack the token for pictures

    def __init__(self, whole: Config, processor: Config, checkpoint: Checkpoint, width: int) -> None:
        usual = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
        config = whole.section("vision_config").with_defaults(**usual, patch_size=16)
        super().__init__(config, processor.with_defaults(resample=_BILINEAR), checkpoint, width)
        self.tiling = Square(side := config.count("image_size", 224), self.resample)
        norm = Norm("mm.soft_emb_norm", self.size, self.epsilon)
        linear = dense("mm.input_projection", self.size, width, bias=False)
        name = "mm.input_projection.weight"
        checkpoint.derive(name, (width, self.size), {name: (self.size, width)}, lambda stored: stored.T)
        if not checkpoint.gguf:  # whose converter has added it
            name, shape = next(norm.tensors())
            checkpoint.derive(name, shape, {name: shape}, lambda stored: stored + 1)
        projector = Step([norm, linear], lambda ops, xs: ops.linear(ops.rms_norm(xs[0], norm), linear))
        self.finish(side, side // self.patch // math.isqrt(whole.count("mm_tokens_per_image", 256)), projector)

    def text(self, size: Size) -> str:
        return f"\n\n{self.marker}\n\n"
