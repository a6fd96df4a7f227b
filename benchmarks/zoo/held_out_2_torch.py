"""The second held-out set: pairs of two torch models, written without sight of tensorkeep."""

from collections import OrderedDict
from functools import partial

import timm
import torch
import transformers as hf
from held_out_1_classes import with_parameters
from pairs import Pair, pair, randomised
from torch import nn
from torch.nn import functional
from torch_filling import changed, config_json, filled, fused, noise, renamed, split
from torchvision import models as tv
from torchvision import ops
from transformers.models.bart.modeling_bart import BartEncoderLayer
from transformers.models.mobilevit.modeling_mobilevit import MobileViTDeepLabV3

TOKENS = torch.randint(3, 150, (3, 14), generator=torch.Generator().manual_seed(2))
IMAGES = noise(8, 3, 64, 64)
QKV = ("q_proj", "k_proj", "v_proj")
LAYERS = {"hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}


def _logits(old, new, **options):
    """Pair two language models, with config.json beside both."""
    options = {"beside_old": config_json(old), "beside_new": config_json(new)} | options
    return Pair(old, new, lambda: old(TOKENS)[0], lambda: new(TOKENS)[0][..., :150], **options)


def _flat(*tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def _with_fresh(model, state, pattern):
    """Fill a model, which keeps its own values for the keys that match `pattern`."""
    return filled(model, state | renamed(model.state_dict(), (f"^(?!.*({pattern}))", None)))


@pair
def gpt2_to_gpt_bigcode():
    """GPT-2 to GPT-BigCode, whose keys are equal but whose kernels are turned and fused by head."""
    old = randomised(hf.GPT2LMHeadModel(hf.GPT2Config(150, 32, 48, 3, 4)))
    state = changed(old.state_dict(), r"\.c_\w+\.weight", torch.t)
    state = changed(state, "c_attn", lambda x: x.unflatten(0, (3, 4, 12)).transpose(0, 1))
    state = changed(state, "c_attn", lambda x: x.flatten(0, 2))
    config = hf.GPTBigCodeConfig(150, 32, 48, 3, 4, multi_query=False)
    return _logits(old, filled(hf.GPTBigCodeForCausalLM(config), state))


@pair
def dbrx_to_mixtral():
    """DBRX, with all its experts' rows in three matrices, to a Mixtral given layer norms."""
    experts = {"ffn_hidden_size": 84, "moe_num_experts": 4, "moe_top_k": 2}
    attention = {"kv_n_heads": 2, "rope_theta": 1e6}
    config = hf.DbrxConfig(48, 4, 3, 32, 150, attn_config=attention, ffn_config=experts)
    old = randomised(hf.DbrxForCausalLM(config))
    sizes = {"intermediate_size": 84, "num_key_value_heads": 2, "num_local_experts": 4}
    new = hf.MixtralForCausalLM(hf.MixtralConfig(150, **LAYERS, **sizes))
    for name in [name for name, _ in new.named_modules() if name.endswith("norm")]:
        new.set_submodule(name, nn.LayerNorm(48, bias=False))
    state = split(old.state_dict(), "Wqkv", QKV, (48, 24, 24))
    for stack, kernel in (("w1", "w1"), ("v1", "w3"), ("w2", "w2")):
        state = split(state, f"mlp.{stack}", [f"{n}.{kernel}.weight" for n in range(4)])
    state = renamed(
        changed(state, "w2", torch.t),
        ("transformer.wte", "model.embed_tokens"),
        ("transformer.norm_f", "model.norm"),
        ("transformer.blocks", "model.layers"),
        ("norm_attn_norm.norm_1", "input_layernorm"),
        ("norm_attn_norm.norm_2", "post_attention_layernorm"),
        ("norm_attn_norm.attn", "self_attn"),
        ("out_proj", "o_proj"),
        ("router.layer", "gate"),
        ("ffn", "block_sparse_moe"),
    )
    return _logits(old, filled(new, state))


@pair
def opt_to_biogpt_grown():
    """OPT to BioGPT, which defines its last norm last and whose tied table has ten more rows."""
    sizes = LAYERS | {"max_position_embeddings": 32, "layer_norm_eps": 1e-5}
    config = hf.OPTConfig(150, **sizes, ffn_dim=192, activation_function="gelu")
    old = randomised(hf.OPTForCausalLM(config))
    state = renamed(
        changed(old.state_dict(), "tokens|lm_head", lambda x: torch.cat([x, noise(10, 48)])),
        ("decoder.final_layer_norm", "decoder.layer_norm"),
        ("model.decoder", "biogpt"),
        ("lm_head", "output_projection"),
    )
    config = hf.BioGptConfig(160, **sizes, intermediate_size=192, scale_embedding=False)
    new = filled(hf.BioGptForCausalLM(config), state)
    return _logits(old, new, undecidable=("embed_tokens", "^output_projection"))


@pair
def bart_to_led():
    """BART to LED, which lacks the first two rows of positions and adds global projections."""
    sizes = {"vocab_size": 150, "d_model": 40, "encoder_layers": 2, "decoder_layers": 2}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_ffn_dim": 160, f"{side}_attention_heads": 4}
    config = hf.BartConfig(**sizes, max_position_embeddings=32)
    old = randomised(hf.BartForConditionalGeneration(config))
    old.final_logits_bias.copy_(noise(1, 150))
    state = changed(old.state_dict(), "embed_positions", lambda table: table[2:])
    state = renamed(state, ("^model", "led"), (r"(encoder\..*attn.)out_proj", r"\1output"))
    for short, name in zip(QKV, ("query", "key", "value"), strict=True):
        state = renamed(state, (rf"(encoder\..*attn.){short}", rf"\1longformer_self_attn.{name}"))
        state |= renamed(state, (rf"\.{name}\.", f".{name}_global."))
    sizes |= {"max_encoder_position_embeddings": 32, "max_decoder_position_embeddings": 32}
    new = filled(hf.LEDForConditionalGeneration(hf.LEDConfig(**sizes, attention_window=32)), state)
    inputs = {"input_ids": TOKENS, "decoder_input_ids": TOKENS.flip(1)}
    runs = lambda: old(**inputs)[0], lambda: new(**inputs, global_attention_mask=TOKENS % 2)[0]
    beside = {"beside_old": config_json(old), "beside_new": config_json(new)}
    return Pair(old, with_parameters(new, "logits_bias"), *runs, undecidable=("_global",), **beside)


@pair
def bert_to_encoder_decoder():
    """One BERT to both halves of an EncoderDecoderModel, whose cross-attention is new."""
    sizes = LAYERS | {"intermediate_size": 192, "max_position_embeddings": 32}
    sizes |= {"vocab_size": 150, "attn_implementation": "eager"}
    old = randomised(hf.BertForMaskedLM(hf.BertConfig(**sizes)))
    config = hf.BertConfig(**sizes, is_decoder=True, add_cross_attention=True)
    halves = {"encoder": hf.BertModel(hf.BertConfig(**sizes))}
    new = hf.EncoderDecoderModel(**halves, decoder=hf.BertLMHeadModel(config))
    state = old.bert.state_dict(prefix="encoder.") | old.state_dict(prefix="decoder.")
    _with_fresh(new, state, "crossattention|pooler")
    # Without the encoder's states, and with every token in sight, the decoder is a BERT.
    return Pair(
        old,
        new,
        lambda: _flat(old.bert(TOKENS)[0], old(TOKENS)[0]),
        lambda: _flat(new.encoder(TOKENS)[0], new.decoder(TOKENS, torch.ones(3, 14, 14))[0]),
        fresh=("crossattention", "pooler"),
        beside_old=config_json(old),
        beside_new=config_json(new),
    )


class FairseqHubert(nn.Module):
    """HuBERT with the names and order of fairseq, and its head for pretraining."""

    def __init__(self, kernels):
        super().__init__()
        self.mask_emb = nn.Parameter(torch.zeros(48))
        self.label_embs_concat = nn.Parameter(torch.zeros(54, 16))
        layers = nn.Sequential()
        for n, kernel in enumerate(kernels):
            conv = nn.Conv1d(32 if n else 1, 32, kernel, 2, bias=False)
            norm = [] if n else [nn.GroupNorm(32, 32)]
            layers.append(nn.Sequential(conv, nn.Dropout(0), *norm, nn.GELU()))
        self.feature_extractor = nn.ModuleDict({"conv_layers": layers})
        self.post_extract_proj = nn.Linear(32, 48)
        conv = nn.utils.weight_norm(nn.Conv1d(48, 48, 16, padding=8, groups=4), dim=2)
        sizes = {"encoder_ffn_dim": 192, "encoder_attention_heads": 4}
        config = hf.BartConfig(d_model=48, **sizes, attn_implementation="eager")
        self.encoder = nn.ModuleDict({"pos_conv": nn.Sequential(conv, nn.GELU())})
        self.encoder["layers"] = nn.ModuleList(BartEncoderLayer(config) for _ in range(3))
        self.encoder["layer_norm"] = nn.LayerNorm(48)
        self.layer_norm = nn.LayerNorm(32)
        self.final_proj = nn.Linear(48, 16)

    def forward(self, sound):
        x = self.feature_extractor.conv_layers(sound[:, None])
        x = self.post_extract_proj(self.layer_norm(x.mT))
        x = self.encoder.layer_norm(x + self.encoder.pos_conv(x.mT).mT[:, :-1])
        for layer in self.encoder.layers:
            x = layer(x, None, None)[0]
        return x


@pair
def hubert_fairseq_to_hf_with_new_head():
    """A class of our own with fairseq's keys and weight_g, weight_v to HuBERT with a CTC head."""
    kernels, sound = (10, 3, 3, 2, 2), noise(2, 800)
    old = randomised(FairseqHubert(kernels))
    sizes = {"conv_dim": [32] * 5, "conv_stride": [2] * 5, "conv_kernel": kernels}
    sizes |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
    new = hf.HubertForCTC(hf.HubertConfig(29, **LAYERS, **sizes, intermediate_size=192))
    state = renamed(
        old.state_dict(),
        ("label_embs_concat|final_proj", None),
        ("mask_emb", "masked_spec_embed"),
        (r"(conv_layers.\d).0", r"\1.conv"),
        (r"(conv_layers.\d).2", r"\1.layer_norm"),
        ("^layer_norm", "feature_projection.layer_norm"),
        ("post_extract_proj", "feature_projection.projection"),
        ("pos_conv.0", "pos_conv_embed.conv"),
        ("weight_([gv])", lambda m: f"parametrizations.weight.original{'gv'.index(m[1])}"),
        ("self_attn_layer_norm", "layer_norm"),
        ("self_attn", "attention"),
        ("fc1", "feed_forward.intermediate_dense"),
        ("fc2", "feed_forward.output_dense"),
        ("^", "hubert."),
    )
    runs = lambda: old(sound), lambda: new.hubert(sound)[0]
    _with_fresh(new, state, "lm_head")
    return Pair(old, new, *runs, fresh=("^lm_head",), beside_new=config_json(new))


@pair
def deit_timm_to_ast_with_new_head():
    """timm's distilled DeiT on spectrograms to the Audio Spectrogram Transformer, with new head."""
    sizes = {"img_size": (32, 96), "in_chans": 1, "embed_dim": 48, "depth": 3, "num_heads": 4}
    old = randomised(timm.models.VisionTransformerDistilled(**sizes, num_classes=20))
    sizes = {"num_mel_bins": 32, "max_length": 96, "frequency_stride": 16, "time_stride": 16}
    config = hf.ASTConfig(**LAYERS, **sizes, intermediate_size=192, layer_norm_eps=1e-6)
    config.num_labels = 12
    state = renamed(
        split(old.state_dict(), "attn.qkv", [f"qkv.{name}" for name in ("query", "key", "value")]),
        ("^head", None),
        ("cls_token", "embeddings.cls_token"),
        ("dist_token", "embeddings.distillation_token"),
        ("pos_embed", "embeddings.position_embeddings"),
        ("patch_embed.proj", "embeddings.patch_embeddings.projection"),
        ("blocks", "encoder.layer"),
        ("qkv", "attention.attention"),
        ("attn.proj", "attention.output.dense"),
        ("^norm", "layernorm"),
        ("norm1", "layernorm_before"),
        ("norm2", "layernorm_after"),
        ("mlp.fc1", "intermediate.dense"),
        ("mlp.fc2", "output.dense"),
        ("^", "audio_spectrogram_transformer."),
    )
    new, mels = _with_fresh(hf.ASTForAudioClassification(config), state, "^class"), noise(2, 96, 32)
    runs = lambda: old.forward_features(mels.mT[:, None]), lambda: new.base_model(mels)[0]
    return Pair(old, new, *runs, fresh=("^classifier",), beside_new=config_json(new))


@pair
def mobilenet_v3_torchvision_to_timm():
    """torchvision's MobileNetV3 to timm's, which has stages and a convolution in its head."""
    old = randomised(tv.mobilenet_v3_small(num_classes=9))
    for norm in (module for module in old.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.train().momentum = 1
    old(IMAGES)  # Without measured statistics, the output hardly depends on the input.
    new = timm.create_model("mobilenetv3_small_100", num_classes=9, bn_eps=1e-3)
    state = changed(old.eval().state_dict(), "classifier.0.weight", lambda x: x[..., None, None])
    # Both define their layers in the order in which they run.
    filled(new, dict(zip(new.state_dict(), state.values(), strict=True)))
    return Pair(old, new, lambda: old(IMAGES), lambda: new(IMAGES))


@pair
def dinov3_hf_to_timm():
    """DINOv3, which defines key, value, query in that order, to timm's with one qkv kernel."""
    sizes = {"intermediate_size": 192, "num_register_tokens": 4, "image_size": 64}
    config = hf.DINOv3ViTConfig(**LAYERS, **sizes, use_gated_mlp=True, hidden_act="silu")
    old = randomised(hf.DINOv3ViTModel(config))
    state = renamed(
        fused(old.state_dict(), [f"{name}.weight" for name in QKV], "qkv.weight"),
        ("mask_token", None),
        (r"^embeddings\.", ""),
        ("register_tokens", "reg_token"),
        ("patch_embeddings", "patch_embed.proj"),
        ("^layer", "blocks"),
        (r"layer_scale(\d).lambda1", r"gamma_\1"),
        ("([qv])_proj.bias", r"\1_bias"),
        ("attention", "attn"),
        ("o_proj", "proj"),
        ("gate_proj", "fc1_g"),
        ("up_proj", "fc1_x"),
        ("down_proj", "fc2"),
    )
    sizes = {"embed_dim": 48, "depth": 3, "num_heads": 4}
    new = filled(timm.create_model("vit_small_plus_patch16_dinov3_qkvb", **sizes), state)
    runs = lambda: old(IMAGES)[0], lambda: new.forward_features(IMAGES)
    return Pair(old, new, *runs, beside_old=config_json(old))


@pair
def swin_v2_torchvision_to_hf():
    """torchvision's Swin V2, with stored tables and a key bias of zeros, to transformers'."""
    parts, depths, heads = tv.swin_transformer, [2, 2, 2], [2, 4, 8]
    kinds = {"block": parts.SwinTransformerBlockV2, "downsample_layer": parts.PatchMergingV2}
    old = randomised(tv.SwinTransformer([4, 4], 16, depths, heads, [4, 4], num_classes=9, **kinds))
    state = split(old.state_dict(), "qkv", ("self.query", "self.key", "self.value"))
    changed(state, "key.bias", torch.zero_)  # These are views, so the old model changes too.
    state = renamed(
        state,
        ("relative_|key.bias", None),
        ("features.0.0", "embeddings.patch_embeddings.projection"),
        ("features.0.2", "embeddings.norm"),
        ("features.([135])", lambda m: f"encoder.layers.{int(m[1]) // 2}.blocks"),
        ("features.([24])", lambda m: f"encoder.layers.{int(m[1]) // 2 - 1}.downsample"),
        ("logit_scale", "self.logit_scale"),
        (r"\.mlp.0", ".intermediate.dense"),
        (r"\.mlp.3|(?<=attn)\.proj", ".output.dense"),
        ("cpb_mlp", "self.continuous_position_bias_mlp"),
        ("attn", "attention"),
        ("^norm", "layernorm"),
        ("norm1", "layernorm_before"),
        ("norm2", "layernorm_after"),
        ("^", "swinv2."),
        ("swinv2.head", "classifier"),
    )
    config = hf.Swinv2Config(64, 4, 3, 16, depths, heads, window_size=4, num_labels=9)
    new = filled(hf.Swinv2ForImageClassification(config), state)
    return Pair(old, new, lambda: old(IMAGES), lambda: new(IMAGES)[0], beside_new=config_json(new))


class DetectronRetinaNet(nn.Module):
    """RetinaNet's pyramid and heads with the names and order of Detectron2."""

    def __init__(self, widths):
        super().__init__()
        conv = partial(nn.Conv2d, 32, kernel_size=3, padding=1)
        self.backbone, self.head = nn.ModuleDict(), nn.ModuleDict()
        for level, width in enumerate(widths, 3):
            self.backbone[f"fpn_lateral{level}"] = nn.Conv2d(width, 32, 1)
            self.backbone[f"fpn_output{level}"] = conv(32)
        self.backbone["top_block"] = nn.ModuleDict({p: conv(32, stride=2) for p in ("p6", "p7")})
        for name in ("cls_subnet", "bbox_subnet"):
            self.head[name] = nn.Sequential(*(m for _ in range(4) for m in (conv(32), nn.ReLU())))
        self.head.update({"cls_score": conv(9 * 7), "bbox_pred": conv(9 * 4)})

    def forward(self, features):
        maps, x, top, head = [], 0, self.backbone.top_block, self.head
        for level in (5, 4, 3):
            x = x + self.backbone[f"fpn_lateral{level}"](features[level - 3])
            maps.insert(0, self.backbone[f"fpn_output{level}"](x))
            x = functional.interpolate(x, scale_factor=2)
        maps += [p6 := top.p6(maps[-1]), top.p7(p6.relu())]
        scores = [head.cls_score(head.cls_subnet(x)) for x in maps]
        boxes = [head.bbox_pred(head.bbox_subnet(x)) for x in maps]
        return _flat(*(x.permute(0, 2, 3, 1) for x in scores + boxes))


@pair
def retinanet_detectron2_to_torchvision():
    """A class of our own with Detectron2's keys to torchvision's pyramid and RetinaNet heads."""
    widths = [64, 128, 256]
    old = randomised(DetectronRetinaNet(widths))
    top = ops.feature_pyramid_network.LastLevelP6P7(32, 32)
    new = nn.ModuleDict({"fpn": ops.FeaturePyramidNetwork(widths, 32, top)})
    new["head"] = tv.detection.retinanet.RetinaNetHead(32, 9, 7)
    state = renamed(
        old.state_dict(),
        (r"backbone.fpn_lateral(\d)", lambda m: f"fpn.inner_blocks.{int(m[1]) - 3}.0"),
        (r"backbone.fpn_output(\d)", lambda m: f"fpn.layer_blocks.{int(m[1]) - 3}.0"),
        ("backbone.top_block", "fpn.extra_blocks"),
        (r"cls_subnet.(\d)", lambda m: f"classification_head.conv.{int(m[1]) // 2}.0"),
        (r"bbox_subnet.(\d)", lambda m: f"regression_head.conv.{int(m[1]) // 2}.0"),
        ("cls_score", "classification_head.cls_logits"),
        ("bbox_pred", "regression_head.bbox_reg"),
    )
    features = [noise(1, width, 2048 // width, 2048 // width) for width in widths]

    def run():
        return _flat(*new.head(list(new.fpn(dict(enumerate(features))).values())).values())

    return Pair(old, filled(new, state), lambda: old(features), run)


@pair
def deeplab_torchvision_to_hf_with_new_head():
    """torchvision's atrous pyramid and a classifier to the DeepLabV3 head of MobileViT."""
    pyramid = tv.segmentation.deeplabv3.ASPP(80, (6, 12, 18), 32)
    old, x = randomised(nn.Sequential(pyramid, nn.Conv2d(32, 21, 1))), noise(2, 80, 24, 24)
    sizes = {"neck_hidden_sizes": [8, 16, 24, 48, 64, 80, 320], "aspp_out_channels": 32}
    new = MobileViTDeepLabV3(hf.MobileViTConfig(**sizes, num_labels=5))
    state = renamed(
        old.state_dict(),
        ("^1", None),
        ("^0", "aspp"),
        (r"convs\.4\.(\d)", lambda m: f"convs.4.conv_1x1.{int(m[1]) - 1}"),
        (r"0(\.\w+)$", r"convolution\1"),
        (r"1(\.\w+)$", r"normalization\1"),
    )
    _with_fresh(new, state, "^classifier")
    return Pair(old, new, lambda: pyramid(x), lambda: new.aspp(x), fresh=("^classifier",))


class TamingVqgan(nn.Module):
    """VQGAN with the order of taming-transformers, whose decoder runs its last level first."""

    def __init__(self, config):
        super().__init__()
        parts = hf.JanusVQVAE(config)
        for name in ("encoder", "decoder", "quantize", "quant_conv", "post_quant_conv"):
            self.add_module(name, parts.get_submodule(name))
        self.decoder.up = self.decoder.up[::-1]

    def decode(self, codes):
        decoder, x = self.decoder, self.post_quant_conv(self.quantize.get_codebook_entry(codes))
        x = decoder.mid(decoder.conv_in(x))
        for level in reversed(decoder.up):
            for n, block in enumerate(level.block):
                x = level.attn[n](block(x)) if level.attn else block(x)
            x = level.upsample(x) if hasattr(level, "upsample") else x
        return decoder.conv_out(functional.silu(decoder.norm_out(x)))


@pair
def vqgan_taming_to_janus():
    """A class of our own with the keys of taming-transformers to the VQ-VAE of Janus."""
    sizes = {"base_channels": 32, "channel_multiplier": [1, 1, 1, 2], "latent_channels": 32}
    config = hf.JanusVQVAEConfig(**sizes, num_embeddings=150, num_patches=3)
    old = randomised(TamingVqgan(config))
    state = renamed(old.state_dict(), (r"\.up\.(\d)", lambda m: f".up.{3 - int(m[1])}"))
    new = filled(hf.JanusVQVAE(config), state)

    def run(model):
        return _flat(model.quant_conv(model.encoder(IMAGES[:1])), model.decode(TOKENS[:, :9]))

    return Pair(old, new, lambda: run(old), lambda: run(new), beside_new=config_json(new))


def _dcgan(tidy):
    """A DCGAN as a tutorial numbers it or, if `tidy`, named and with no bias before a norm."""
    spectral = (nn.utils.parametrizations if tidy else nn.utils).spectral_norm
    up, down = OrderedDict(), OrderedDict()
    for n, sizes in enumerate(((20, 64), (64, 32), (32, 32), (32, 16)), 1):
        up[f"deconv{n}"] = nn.ConvTranspose2d(*sizes, 4, 2, int(n > 1), bias=not tidy)
        up |= {f"bn{n}": nn.BatchNorm2d(sizes[1]), f"relu{n}": nn.ReLU()}
    up["to_rgb"] = nn.Conv2d(16, 3, 3, padding=1)
    for n, sizes in enumerate(((3, 16), (16, 32), (32, 32), (32, 64)), 1):
        down |= {f"conv{n}": spectral(nn.Conv2d(*sizes, 4, 2, 1)), f"act{n}": nn.LeakyReLU(0.2)}
    down |= {"flatten": nn.Flatten(), "score": spectral(nn.Linear(256, 1))}
    if tidy:
        return nn.ModuleDict({"discriminator": nn.Sequential(down), "generator": nn.Sequential(up)})
    halves = {"netG": up.values(), "netD": down.values()}
    return nn.ModuleDict({name: nn.Sequential(*layers) for name, layers in halves.items()})


@pair
def dcgan_numbered_to_named():
    """A GAN of our own to one with parametrized spectral norms and no bias before a batch norm."""
    old, new, latents = randomised(_dcgan(False)), _dcgan(True), noise(4, 20, 1, 1)
    for _ in range(5):  # Let the power iteration settle, as training would.
        old.netD.train()(IMAGES[..., :32, :32])
    state = old.eval().state_dict()
    for was, now in (("netG", "generator"), ("netD", "discriminator")):
        for n, (name, _) in enumerate(new[now].named_children()):
            state = renamed(state, (rf"{was}\.{n}\.", f"{now}.{name}."))
    for n in range(1, 5):
        mean = f"generator.bn{n}.running_mean"
        state[mean] = state[mean] - state.pop(f"generator.deconv{n}.bias")
    rules = ("_orig", ".original"), (r"_([uv])$", r".0._\1")
    filled(new, renamed(state, *rules, (r"weight\.", "parametrizations.weight.")))

    def run(generator, discriminator):
        return _flat(images := generator(latents), discriminator(images))

    runs = lambda: run(old.netG, old.netD), lambda: run(new.generator, new.discriminator)
    return Pair(old, with_parameters(new, r"\._[uv]$"), *runs)
