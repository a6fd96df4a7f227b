"""Pairs of image models in which both sides are torch modules."""

import timm
import torch
import torch_custom as custom
import transformers as hf
from pairs import Pair, pair, randomised
from torch import nn
from torch_filling import changed, filled, fused, noise, renamed, split
from torchvision import models as tv

IMAGES = noise(3, 3, 64, 64)
WIDTHS, DEPTHS = (8, 16, 32, 64), (2, 2, 3, 2)
VIT = {"img_size": 64, "patch_size": 16, "embed_dim": 48, "depth": 3, "num_heads": 4}


def _image_pair(old, new, **options):
    def logits(model):
        output = model(IMAGES)
        return getattr(output, "logits", output)

    return Pair(old, new, lambda: logits(old), lambda: logits(new), **options)


def _numbered(template, number):
    """Make a replacement that puts `number` of the pattern's first group into the template."""
    return lambda match: template.format(number(int(match[1])))


def _narrow_stem(resnet):
    """Replace the stem, which timm and torchvision both fix at 64 channels."""
    resnet.conv1, resnet.bn1 = nn.Conv2d(3, 8, 7, 2, 3, bias=False), nn.BatchNorm2d(8)
    return resnet


def _calibrated(model):
    """Measure the batch norms' statistics, or a deep model's output hardly depends on its input."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = 1
    model(noise(16, 3, 64, 64))
    return model.eval()


@pair
def resnet_timm_to_hf():
    """timm's ResNet of basic blocks to that of transformers."""
    block = timm.models.resnet.BasicBlock
    old = _narrow_stem(timm.models.ResNet(block, DEPTHS, num_classes=10, channels=WIDTHS))
    old.layer1[0] = block(8, 8)
    config = hf.ResNetConfig(3, 8, WIDTHS, DEPTHS, layer_type="basic", num_labels=10)
    state = renamed(
        randomised(old).state_dict(),
        ("^conv1", "resnet.embedder.embedder.convolution"),
        ("^bn1", "resnet.embedder.embedder.normalization"),
        (r"^layer(\d)", _numbered("resnet.encoder.stages.{}.layers", lambda n: n - 1)),
        (r"conv(\d)", _numbered("layer.{}.convolution", lambda n: n - 1)),
        (r"bn(\d)", _numbered("layer.{}.normalization", lambda n: n - 1)),
        ("downsample.0", "shortcut.convolution"),
        ("downsample.1", "shortcut.normalization"),
        ("^fc", "classifier.1"),
    )
    return _image_pair(old, filled(hf.ResNetForImageClassification(config), state))


@pair
def resnet_hf_to_torchvision():
    """The ResNet of bottlenecks in transformers to torchvision's."""
    config = hf.ResNetConfig(3, 8, [4 * width for width in WIDTHS], DEPTHS, num_labels=10)
    old = randomised(hf.ResNetForImageClassification(config))
    new = _narrow_stem(tv.ResNet(tv.resnet.Bottleneck, DEPTHS))
    new.inplanes, new.fc = 8, nn.Linear(256, 10)
    for stage, (width, depth) in enumerate(zip(WIDTHS, DEPTHS, strict=True), 1):
        layer = new._make_layer(tv.resnet.Bottleneck, width, depth, stride=min(stage, 2))
        setattr(new, f"layer{stage}", layer)
    state = renamed(
        old.state_dict(),
        ("resnet.embedder.embedder.convolution", "conv1"),
        ("resnet.embedder.embedder.normalization", "bn1"),
        (r"layer\.(\d).convolution", _numbered("conv{}", lambda n: n + 1)),
        (r"layer\.(\d).normalization", _numbered("bn{}", lambda n: n + 1)),
        (r"resnet.encoder.stages.(\d).layers", _numbered("layer{}", lambda n: n + 1)),
        ("shortcut.convolution", "downsample.0"),
        ("shortcut.normalization", "downsample.1"),
        ("classifier.1", "fc"),
    )
    return _image_pair(old, filled(new, state))


@pair
def convnext_timm_to_hf():
    """timm's ConvNeXt to that of transformers."""
    old = randomised(timm.models.ConvNeXt(num_classes=10, depths=DEPTHS, dims=WIDTHS))
    config = hf.ConvNextConfig(
        hidden_sizes=WIDTHS, depths=DEPTHS, layer_norm_eps=1e-6, num_labels=10
    )
    state = renamed(
        old.state_dict(),
        ("stem.0", "convnext.embeddings.patch_embeddings"),
        ("stem.1", "convnext.embeddings.layernorm"),
        ("^stages", "convnext.encoder.stages"),
        ("blocks", "layers"),
        ("downsample", "downsampling_layer"),
        ("gamma", "layer_scale_parameter"),
        ("conv_dw", "dwconv"),
        ("mlp.fc", "pwconv"),
        ("head.norm", "convnext.layernorm"),
        (r"\.norm\.", ".layernorm."),
        ("head.fc", "classifier"),
    )
    return _image_pair(old, filled(hf.ConvNextForImageClassification(config), state))


@pair
def convnext_torchvision_to_timm():
    """torchvision's ConvNeXt, whose modules have only numbers, to timm's."""
    stages = zip(WIDTHS, (*WIDTHS[1:], None), DEPTHS, strict=True)
    old = randomised(tv.ConvNeXt([tv.convnext.CNBlockConfig(*s) for s in stages], num_classes=10))
    state = renamed(
        changed(old.state_dict(), "layer_scale", torch.flatten),
        ("features.0", "stem"),
        ("features.([1357])", _numbered("stages.{}.blocks", lambda n: n // 2)),
        ("features.([246])", _numbered("stages.{}.downsample", lambda n: n // 2)),
        ("layer_scale", "gamma"),
        (r"block\.0", "conv_dw"),
        (r"block\.2", "norm"),
        (r"block\.3", "mlp.fc1"),
        (r"block\.5", "mlp.fc2"),
        ("classifier.0", "head.norm"),
        ("classifier.2", "head.fc"),
    )
    new = timm.models.ConvNeXt(num_classes=10, depths=DEPTHS, dims=WIDTHS)
    return _image_pair(old, filled(new, state))


@pair
def vit_torchvision_to_timm():
    """torchvision's vision transformer to timm's."""
    old = randomised(tv.VisionTransformer(64, 16, 3, 4, 48, 192, num_classes=10))
    state = renamed(
        old.state_dict(),
        ("class_token", "cls_token"),
        ("conv_proj", "patch_embed.proj"),
        ("encoder.pos_embedding", "pos_embed"),
        ("encoder.layers.encoder_layer_", "blocks."),
        ("ln_", "norm"),
        ("self_attention.in_proj_", "attn.qkv."),
        ("self_attention.out_proj", "attn.proj"),
        ("mlp.0", "mlp.fc1"),
        ("mlp.3", "mlp.fc2"),
        ("encoder.ln", "norm"),
        ("heads.head", "head"),
    )
    return _image_pair(old, filled(timm.models.VisionTransformer(**VIT, num_classes=10), state))


@pair
def vit_timm_to_hf_with_new_head():
    """timm's vision transformer without a head to a classifier of transformers."""
    old = randomised(timm.models.VisionTransformer(**VIT, num_classes=0))
    config = hf.ViTConfig(48, 3, 4, 192, layer_norm_eps=1e-6, image_size=64, num_labels=7)
    new = randomised(hf.ViTForImageClassification(config), seed=1)
    state = renamed(
        split(old.state_dict(), "qkv", ("query", "key", "value")),
        ("cls_token", "vit.embeddings.cls_token"),
        ("pos_embed", "vit.embeddings.position_embeddings"),
        ("patch_embed.proj", "vit.embeddings.patch_embeddings.projection"),
        ("blocks", "vit.encoder.layer"),
        ("norm1", "layernorm_before"),
        ("norm2", "layernorm_after"),
        ("attn.proj", "attention.output.dense"),
        ("attn", "attention.attention"),
        ("mlp.fc1", "intermediate.dense"),
        ("mlp.fc2", "output.dense"),
        ("^norm", "vit.layernorm"),
    )
    filled(new, state | new.classifier.state_dict(prefix="classifier."))
    return Pair(
        old, new, lambda: old(IMAGES), lambda: new.vit(IMAGES)[0][:, 0], fresh=("^classifier",)
    )


@pair
def swin_torchvision_to_timm():
    """torchvision's Swin, which stores its position indices, to timm's, which does not."""
    depths, heads = (2, 2, 2), (2, 4, 8)
    old = randomised(tv.SwinTransformer([4, 4], 16, depths, heads, [4, 4], num_classes=10))
    new = timm.models.SwinTransformer(
        64, num_classes=10, embed_dim=16, depths=depths, num_heads=heads, window_size=4
    )
    state = renamed(
        old.state_dict(),
        ("relative_position_index", None),
        ("features.0.0", "patch_embed.proj"),
        ("features.0.2", "patch_embed.norm"),
        ("features.([135])", _numbered("layers.{}.blocks", lambda n: n // 2)),
        ("features.([24])", _numbered("layers.{}.downsample", lambda n: n // 2)),
        ("mlp.0", "mlp.fc1"),
        ("mlp.3", "mlp.fc2"),
        ("^head", "head.fc"),
    )
    return _image_pair(old, filled(new, state))


@pair
def efficientnet_timm_to_torchvision():
    """timm's EfficientNet to torchvision's, whose modules have only numbers."""
    old = timm.models.efficientnet._gen_efficientnet("efficientnet_b0", 0.25, 0.5, num_classes=10)
    stages, _ = tv.efficientnet._efficientnet_conf(
        "efficientnet_b0", width_mult=0.25, depth_mult=0.5
    )
    first = {"conv_dw": "0.0", "bn1": "0.1", "se": "1", "conv_pw": "2.0", "bn2": "2.1"}
    others = {"conv_pw": "0.0", "bn1": "0.1", "conv_dw": "1.0", "bn2": "1.1", "se": "2"}
    others |= {"conv_pwl": "3.0", "bn3": "3.1"}
    state = renamed(
        _calibrated(randomised(old)).state_dict(),
        ("^conv_stem", "features.0.0"),
        ("^bn1", "features.0.1"),
        ("^conv_head", "features.8.0"),
        ("^bn2", "features.8.1"),
        *[(rf"(?<=blocks\.0\.\d\.){name}\b", f"block.{place}") for name, place in first.items()],
        *[(rf"\b{name}\b", f"block.{place}") for name, place in others.items()],
        (r"^blocks\.(\d)", _numbered("features.{}", lambda n: n + 1)),
        ("conv_reduce", "fc1"),
        ("conv_expand", "fc2"),
        ("classifier", "classifier.1"),
    )
    return _image_pair(old, filled(tv.EfficientNet(stages, 0.2, num_classes=10), state))


@pair
def pvt_v2_timm_to_hf():
    """timm's PVT v2, which fuses only keys and values, to that of transformers."""
    shared = {"depths": (2, 2, 2), "sr_ratios": (4, 2, 1), "mlp_ratios": (8, 4, 4)}
    widths, heads = (16, 32, 64), (1, 2, 4)
    old = timm.models.PyramidVisionTransformerV2(
        **shared, embed_dims=widths, num_heads=heads, num_classes=10
    )
    config = hf.PvtV2Config(
        **shared,
        num_encoder_blocks=3,
        hidden_sizes=widths,
        num_attention_heads=heads,
        num_labels=10,
    )
    state = renamed(
        split(randomised(old).state_dict(), "kv", ("key", "value")),
        ("^patch_embed", "stages.0.downsample"),
        ("stages", "pvt_v2.encoder.layers"),
        ("downsample", "patch_embedding"),
        (r"norm(\d)", r"layer_norm_\1"),
        (r"\.norm\.", ".layer_norm."),
        ("attn", "attention"),
        (r"\.q\.", ".query."),
        (r"\.sr\.", ".spatial_reduction."),
        ("mlp.fc", "mlp.dense"),
        ("dwconv", "dwconv.dwconv"),
        ("^head", "classifier"),
    )
    return _image_pair(old, filled(hf.PvtV2ForImageClassification(config), state))


@pair
def clip_hf_to_open_clip():
    """CLIP to a class of our own with open_clip's names and a square, bare text projection."""

    def tower(width, **others):
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 3}
        return sizes | {"num_attention_heads": 4, "hidden_act": "gelu"} | others

    # An eos_token_id of 2 pools at the highest token, as open_clip does.
    text = tower(32, vocab_size=200, max_position_embeddings=20, eos_token_id=2)
    vision = tower(48, image_size=64, patch_size=16)
    config = hf.CLIPConfig(text_config=text, vision_config=vision, projection_dim=32)
    old = randomised(hf.CLIPModel(config))
    state = renamed(
        fused(old.state_dict(), ("q_proj.", "k_proj.", "v_proj."), "in_proj_"),
        (r"text_model\.|embeddings\.", ""),
        ("vision_model", "visual"),
        ("position_embedding.weight", "positional_embedding"),
        ("patch_embedding", "conv1"),
        ("pre_layrnorm", "ln_pre"),
        ("post_layernorm", "ln_post"),
        ("final_layer_norm", "ln_final"),
        ("encoder.layers", "transformer.resblocks"),
        ("layer_norm", "ln_"),
        ("self_attn", "attn"),
        ("fc1", "c_fc"),
        ("fc2", "c_proj"),
        ("visual_projection.weight", "visual.proj"),
        ("text_projection.weight", "text_projection"),
    )
    new = filled(custom.OpenClip(config), changed(state, r"(\.proj|_projection)$", torch.t))
    tokens = torch.randint(200, (5, 12), generator=torch.Generator().manual_seed(0))
    return Pair(old, new, lambda: old(tokens, IMAGES).logits_per_image, lambda: new(tokens, IMAGES))


@pair
def discriminator_spectral_norm_to_plain():
    """A GAN's discriminator with torch's spectral norm on each layer to the same without it."""

    def discriminator(wrap):
        layers = []
        for inputs, width in zip((3, *WIDTHS[:-1]), WIDTHS, strict=True):
            layers += [wrap(nn.Conv2d(inputs, width, 4, 2, 1)), nn.LeakyReLU(0.1)]
            layers += [wrap(nn.Conv2d(width, width, 3, 1, 1)), nn.LeakyReLU(0.1)]
        return nn.Sequential(*layers, nn.Flatten(), wrap(nn.Linear(1024, 10)))

    torch.manual_seed(0)
    old = randomised(discriminator(nn.utils.spectral_norm)).train()
    for _ in range(20):  # Each step in training refines the stored singular vectors.
        old(IMAGES)
    state = dict(old.eval().state_dict())
    for key in [key.removesuffix("_orig") for key in state if key.endswith("_orig")]:
        kernel, u, v = (state.pop(f"{key}_{part}") for part in ("orig", "u", "v"))
        state[key] = kernel / (u @ kernel.flatten(1) @ v)
    return _image_pair(old, filled(discriminator(lambda layer: layer), state))
