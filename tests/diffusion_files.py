"""Small Stable Diffusion models with random weights, in both layouts, and what diffusers draws with them."""

import base64
import io
import re

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

diffusers.logging.disable_progress_bar()
_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
_ATTENDS, _PLAIN = "CrossAttn{}Block2D", "{}Block2D"
PUBLISHED_UNETS = {  # where their shapes differ from diffusers' defaults
    "sd1": {"sample_size": 64, "cross_attention_dim": 768},
    "sdxl": {
        "sample_size": 128,
        "block_out_channels": (320, 640, 1280),
        "down_block_types": [each.format("Down") for each in (_PLAIN, _ATTENDS, _ATTENDS)],
        "up_block_types": [each.format("Up") for each in (_ATTENDS, _ATTENDS, _PLAIN)],
        "transformer_layers_per_block": (1, 2, 10),
        "attention_head_dim": (5, 10, 20),
        "cross_attention_dim": 2048,
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
}


def tokenizer(**settings):
    letters = sorted(ByteLevel.alphabet())
    words = [*letters, *(f"{each}</w>" for each in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {word: index for index, word in enumerate(words)}
    return transformers.CLIPTokenizer(vocabulary, [], model_max_length=77, **settings)


def _encoder(kind, width, activation):
    sizes = {"hidden_size": width, "intermediate_size": 32, "projection_dim": width, "vocab_size": 514}
    tokens = {"bos_token_id": 512, "eos_token_id": 513, "pad_token_id": 513}
    layers = {"num_hidden_layers": 3, "num_attention_heads": 2, "hidden_act": activation}
    return kind(transformers.CLIPTextConfig(**sizes, **tokens, **layers))


def make_pipeline(folder, family="sd1"):
    """It draws 64x64. Its `sd2` predicts v."""
    torch.manual_seed(0)
    xl = family == "sdxl"
    blocks = [_PLAIN, _ATTENDS] if xl else [_ATTENDS, _PLAIN]
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 8}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        down_block_types=[each.format("Down") for each in blocks],
        up_block_types=[each.format("Up") for each in reversed(blocks)],
        cross_attention_dim=40 if xl else 16,
        use_linear_projection=family != "sd1",
        **(added | {"projection_class_embeddings_input_dim": 6 * 8 + 24} if xl else {}),
    )
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=(8, 8, 8, 16),
        norm_num_groups=4,
        sample_size=64,
    )
    prediction = "v_prediction" if family == "sd2" else "epsilon"
    parts = {
        "unet": unet,
        "vae": vae,
        "text_encoder": _encoder(transformers.CLIPTextModel, 16, "gelu" if family == "sd2" else "quick_gelu"),
        "tokenizer": tokenizer(),
        "scheduler": diffusers.EulerDiscreteScheduler(**_BETAS, prediction_type=prediction),
    }
    if xl:
        second = _encoder(transformers.CLIPTextModelWithProjection, 24, "gelu")
        pipeline = diffusers.StableDiffusionXLPipeline(
            **parts, text_encoder_2=second, tokenizer_2=tokenizer(pad_token="!")
        )
    else:
        unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
        pipeline = diffusers.StableDiffusionPipeline(**parts, **unchecked)
    pipeline.save_pretrained(folder)
    return folder


def make_pictures(folder, count=4, side=80):
    """Red discs, as kohya's `3_sks`."""
    (subset := folder / "3_sks").mkdir(parents=True)
    for index in range(count):
        picture = Image.new("RGB", (side, side), (index % 256, 200, 255))
        ImageDraw.Draw(picture).circle((side // 3 + 3 * index % (side // 3), side // 2), side // 4, "red")
        picture.save(subset / f"{index}.png")
        (subset / f"{index}.txt").write_text("sks, red, round")
    return folder


def reference(folder, lora=None):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    if lora:
        pipeline.load_lora_weights(lora.parent, weight_name=lora.name, adapter_name="tested")
    return pipeline


def reference_picture(pipeline, prompt, seed, steps=3, **settings):
    settings = {"num_inference_steps": steps, "guidance_scale": 7.5} | settings
    return np.asarray(pipeline(prompt, generator=torch.Generator().manual_seed(seed), **settings).images[0], int)


def drawn(server, model, prompt, seed, size="auto", **settings):
    """Through the stock client."""
    more = {"seed": seed, "steps": 3} | settings
    answer = server.client.images.generate(model=model, prompt=prompt, size=size, extra_body=more)
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(answer.data[0].b64_json))), int)


def distance(one, other):
    """In levels of 255."""
    return np.abs(one - other).max()


@torch.no_grad()
def fixed_loss(pipeline, data):
    """With diffusers alone, on noise and timesteps that training has not seen."""
    pixels = torch.cat([pipeline.image_processor.preprocess(Image.open(each), 64, 64) for each in data.glob("*/*.png")])
    clean = (pipeline.vae.encode(pixels).latent_dist.mean * pipeline.vae.config.scaling_factor).repeat(4, 1, 1, 1)
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(99))
    timesteps = torch.linspace(20, 980, len(clean)).long()
    noisy = diffusers.DDPMScheduler.from_config(pipeline.scheduler.config).add_noise(clean, noise, timesteps)
    states = pipeline.encode_prompt("sks, red, round", "cpu", len(clean), False)[0]
    return (pipeline.unet(noisy, timesteps, states).sample - noise).square().mean().item()


def make_checkpoint(folder, path, **markers):
    """The folder's weights as one file, under the names of Stability's own code."""
    pipeline, tensors = reference(folder), {}
    tensors |= {f"model.diffusion_model.{_unet_name(pipeline.unet, k)}": v for k, v in _items(pipeline.unet)}
    for name, tensor in _items(pipeline.vae):
        flat = "attentions" in name and tensor.ndim == 2
        tensors[f"first_stage_model.{_vae_name(name)}"] = tensor[..., None, None] if flat else tensor
    if hasattr(pipeline, "text_encoder_2"):
        tensors |= {f"conditioner.embedders.0.transformer.text_model.{k}": v for k, v in _items(pipeline.text_encoder)}
        tensors |= {f"conditioner.embedders.1.model.{k}": v for k, v in _open_clip(pipeline.text_encoder_2)}
    elif pipeline.text_encoder.config.hidden_act == "gelu":
        tensors |= {f"cond_stage_model.model.{k}": v for k, v in _open_clip(pipeline.text_encoder)}
    else:
        tensors |= {f"cond_stage_model.transformer.text_model.{k}": v for k, v in _items(pipeline.text_encoder)}
    save_file({name: each.contiguous() for name, each in (tensors | markers).items()}, path)
    return path


def _items(network):
    return [(name.removeprefix("text_model."), tensor) for name, tensor in network.state_dict().items()]


def _renamed(name, *pairs):
    for old, new in pairs:
        name = re.sub(old, new, name)
    return name


def _unet_name(unet, name):
    if "resnets" in name:
        name = _renamed(name, ("norm1", "in_layers.0"), ("conv1", "in_layers.2"), ("norm2", "out_layers.0"))
        name = _renamed(name, ("conv2", "out_layers.3"), ("time_emb_proj", "emb_layers.1"))
    upsampler = 1 + hasattr(unet.up_blocks[0], "attentions")
    return _renamed(
        name,
        ("conv_shortcut", "skip_connection"),
        (r"^down_blocks.(\d).(res|att)\w+.0", lambda m: f"input_blocks.{2 * int(m[1]) + 1}.{int(m[2] == 'att')}"),
        (r"^up_blocks.(\d).(res|att)\w+.(\d)", lambda m: f"output_blocks.{2 * int(m[1]) + int(m[3])}.{+(m[2] < 'r')}"),
        ("down_blocks.0.downsamplers.0.conv", "input_blocks.2.0.op"),
        ("up_blocks.0.upsamplers.0", f"output_blocks.1.{upsampler}"),
        (r"mid_block.resnets.(\d)", lambda m: f"middle_block.{2 * int(m[1])}"),
        ("mid_block.attentions.0", "middle_block.1"),
        (r"time_embedding.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
        (r"add_embedding.linear_(\d)", lambda m: f"label_emb.0.{2 * int(m[1]) - 2}"),
        *[("^conv_in", "input_blocks.0.0"), ("^conv_norm_out", "out.0"), ("^conv_out", "out.2")],
    )


def _vae_name(name):
    return _renamed(
        name,
        (r"down_blocks.(\d).resnets", r"down.\1.block"),
        (r"down_blocks.(\d).downsamplers.0", r"down.\1.downsample"),
        (r"up_blocks.(\d).resnets", lambda m: f"up.{3 - int(m[1])}.block"),
        (r"up_blocks.(\d).upsamplers.0", lambda m: f"up.{3 - int(m[1])}.upsample"),
        (r"mid_block.resnets.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
        *[("mid_block.attentions.0", "mid.attn_1"), ("group_norm", "norm"), ("to_out.0", "proj_out"), ("to_", "")],
        *[("conv_shortcut", "nin_shortcut"), ("conv_norm_out", "norm_out")],
    )


def _open_clip(encoder):
    tensors = dict(_items(encoder))
    for name, tensor in tensors.items():
        if "q_proj" in name:
            tensor = torch.cat([tensors[name.replace("q_proj", f"{each}_proj")] for each in "qkv"])
        if "k_proj" not in name and "v_proj" not in name:
            pairs = [("embeddings.position_embedding.weight", "positional_embedding"), (r"^embeddings\.", "")]
            pairs += [("encoder.layers", "transformer.resblocks"), ("final_layer_norm", "ln_final")]
            pairs += [("layer_norm", "ln_"), ("fc1", "c_fc"), ("fc2", "c_proj"), ("self_attn", "attn")]
            pairs += [(r"q_proj\.", "in_proj_"), ("text_projection.weight", "text_projection")]
            yield _renamed(name, *pairs), tensor.T if name.startswith("text_projection") else tensor
