"""The first held-out set: pairs of two torch models, written without sight of tensorkeep."""

import held_out_1_classes as classes
import timm
import torch
import transformers as hf
from pairs import Pair, pair, randomised
from torch import nn
from torch_filling import changed, config_json, filled, fused, noise, renamed, split
from torchvision import models as tv
from transformers.models.phi.modeling_phi import PhiAttention
from transformers.models.qwen3_vl_moe.configuration_qwen3_vl_moe import Qwen3VLMoeTextConfig

TOKENS = torch.randint(3, 160, (3, 14), generator=torch.Generator().manual_seed(1))
IMAGES = noise(3, 3, 128, 128)
QKV = ("q_proj", "k_proj", "v_proj")
DECODER = {"vocab_size": 160, "hidden_size": 72, "intermediate_size": 200, "num_hidden_layers": 4}
DECODER |= {"num_attention_heads": 6, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def _same_call(old, new, inputs, **options):
    def run(model):
        output = model(inputs)
        return output if torch.is_tensor(output) else output[0]

    return Pair(old, new, lambda: run(old), lambda: run(new), **options)


def _calibrated(model):
    """Measure the batch norms' statistics, or a deep model's output hardly depends on its input."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.train().momentum = 1
    with torch.no_grad():
        model(noise(16, 3, 128, 128))
    return model.eval()


@pair
def gpt_neox_to_starcoder2():
    """Sequential GPT-NeoX, fused by head, to StarCoder2, with config.json beside the source."""
    config = hf.GPTNeoXConfig(
        **DECODER, rotary_pct=1.0, use_parallel_residual=False, hidden_act="gelu_pytorch_tanh"
    )
    old = randomised(hf.GPTNeoXForCausalLM(config))
    config = hf.Starcoder2Config(**DECODER, num_key_value_heads=6, tie_word_embeddings=False)
    state = renamed(
        split(old.state_dict(), "query_key_value", QKV, groups=6),
        ("^gpt_neox", "model"),
        ("embed_in", "embed_tokens"),
        ("embed_out", "lm_head"),
        (r"\.attention\.", ".self_attn."),
        ("dense_h_to_4h", "c_fc"),
        ("dense_4h_to_h", "c_proj"),
        ("dense", "o_proj"),
        ("final_layer_norm", "norm"),
    )
    new = filled(hf.Starcoder2ForCausalLM(config), state)
    return _same_call(old, new, TOKENS, beside_old=config_json(old))


@pair
def codegen_to_gptj():
    """CodeGen, fused as query, value, key in each of four shards, to GPT-J, with config.json."""
    sizes = {"vocab_size": 160, "n_positions": 32, "n_embd": 64, "n_layer": 3, "n_head": 8}
    sizes |= {"rotary_dim": 4, "bos_token_id": 1, "eos_token_id": 2}
    old = randomised(hf.CodeGenForCausalLM(hf.CodeGenConfig(**sizes)))
    state = split(old.state_dict(), "qkv_proj", ("q_proj", "v_proj", "k_proj"), groups=4)
    new = filled(hf.GPTJForCausalLM(hf.GPTJConfig(**sizes)), state)
    return _same_call(old, new, TOKENS, beside_old=config_json(old), beside_new=config_json(new))


@pair
def glm_to_qwen2():
    """GLM, with rotary pairs and a fused gate, to Qwen2, with config.json beside both."""
    sizes = DECODER | {"num_key_value_heads": 2, "rms_norm_eps": 1e-6}
    old = randomised(hf.GlmForCausalLM(hf.GlmConfig(**sizes, head_dim=12, partial_rotary_factor=1)))
    state = changed(
        split(old.state_dict(), "gate_up_proj", ("gate_proj", "up_proj")),
        "[qk]_proj",
        lambda rows: rows.unflatten(0, (-1, 6, 2)).transpose(1, 2).flatten(0, 2),
    )
    new = filled(hf.Qwen2ForCausalLM(hf.Qwen2Config(**sizes)), state)
    return _same_call(old, new, TOKENS, beside_old=config_json(old), beside_new=config_json(new))


@pair
def persimmon_fused_to_phi_attention():
    """Persimmon, fused by head, to the same with Phi's attention. Only norms give the head size."""
    config = hf.PersimmonConfig(**DECODER, attn_implementation="eager")
    old, new = randomised(hf.PersimmonForCausalLM(config)), hf.PersimmonForCausalLM(config)
    phi = hf.PhiConfig(**DECODER, qk_layernorm=True, attn_implementation="eager")
    for number, layer in enumerate(new.model.layers):
        layer.self_attn = PhiAttention(phi, number)
    filled(new, split(old.state_dict(), "query_key_value", QKV, groups=6))
    return _same_call(old, new, TOKENS)


@pair
def olmo2_original_to_hf():
    """A class of our own with the names, order and fusions of allenai/OLMo to OLMo 2."""
    new = hf.Olmo2ForCausalLM(hf.Olmo2Config(**DECODER))
    old = randomised(classes.Olmo(new.config))
    state = split(old.state_dict(), "att_proj", [f"self_attn.{name}" for name in QKV])
    state = renamed(
        split(state, "ff_proj", ("mlp.up_proj", "mlp.gate_proj")),
        ("transformer.wte", "model.embed_tokens"),
        ("transformer.ln_f", "model.norm"),
        ("transformer.ff_out", "lm_head"),
        ("transformer.blocks", "model.layers"),
        ("([qk]_norm)", r"self_attn.\1"),
        ("attn_out", "self_attn.o_proj"),
        ("ff_out", "mlp.down_proj"),
        ("attn_norm", "post_attention_layernorm"),
        ("ff_norm", "post_feedforward_layernorm"),
    )
    return _same_call(old, filled(new, state), TOKENS, beside_new=config_json(new))


@pair
def qwen3_vl_moe_to_qwen3_moe():
    """Qwen3-VL's text model, with experts stacked, fused and transposed, to Qwen3 MoE."""
    sizes = DECODER | {"num_hidden_layers": 3, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 28}
    sizes |= {"norm_topk_prob": True, "rope_theta": 10000.0}
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2]}
    old = randomised(hf.Qwen3VLMoeTextModel(Qwen3VLMoeTextConfig(**sizes, rope_scaling=rope)))
    state = changed(old.state_dict(), "experts", lambda stack: stack.mT.flatten(0, 1))
    for kernel in ("gate_up_proj", "down_proj"):
        state = split(
            state, f"experts.{kernel}", [f"experts.{n}.{kernel}.weight" for n in range(6)]
        )
    state = split(state, "gate_up_proj", ("gate_proj", "up_proj"))
    return _same_call(old, filled(hf.Qwen3MoeModel(hf.Qwen3MoeConfig(**sizes)), state), TOKENS)


@pair
def m2m100_fairseq_to_hf_grown():
    """A class of our own with fairseq's keys to M2M-100, whose tied table has four more rows."""
    sizes = {"d_model": 40, "encoder_layers": 3, "decoder_layers": 2}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_ffn_dim": 96, f"{side}_attention_heads": 5}
    config = hf.M2M100Config(160, **sizes, attn_implementation="eager")
    old = randomised(classes.FairseqTransformer(config))
    new = hf.M2M100ForConditionalGeneration(hf.M2M100Config(164, **sizes))
    state = renamed(
        changed(
            old.state_dict(),
            "embed_tokens|output_projection",
            lambda rows: torch.cat([rows, noise(4, 40)]),
        ),
        ("version|_float_tensor", None),
        ("^", "model."),
        ("model.decoder.output_projection", "lm_head"),
    )
    filled(new, state | {"model.shared.weight": state["lm_head.weight"]})
    source, target = TOKENS[:, :8], TOKENS[:, 8:]
    return Pair(
        old,
        new,
        lambda: old(source, target),
        lambda: new(source, decoder_input_ids=target).logits[..., :160],
        undecidable=(r"\.shared\.", r"\.embed_tokens\.", "^lm_head"),
    )


@pair
def encodec_original_to_hf():
    """A class of our own with EnCodec's names and weight_g, weight_v to the parametrized one."""
    sizes = {"hidden_size": 24, "num_filters": 8, "upsampling_ratios": [4, 2]}
    config = hf.EncodecConfig(**sizes, codebook_size=32, target_bandwidths=[45.0])
    old = randomised(classes.Encodec(config))
    new = classes.with_parameters(hf.EncodecModel(config), "codebook")
    state = renamed(
        old.state_dict(),
        (r"\.model\.", ".layers."),
        (r"conv\.conv|convtr\.convtr", "conv"),
        ("weight_g", "parametrizations.weight.original0"),
        ("weight_v", "parametrizations.weight.original1"),
        (r"\.vq\.", "."),
        ("_codebook", "codebook"),
    )
    # Choosing codes would hide small differences, so each half gets an input of its own.
    sound, codes = noise(2, 1, 112), TOKENS[:, None] % 32

    def both(encode, decode):
        return torch.cat([encode(sound).flatten(), decode(codes).flatten()])

    return Pair(
        old,
        filled(new, state),
        lambda: both(old.encoder.model, old.decode),
        lambda: both(new.encoder, lambda codes: new.decoder(new.quantizer.decode(codes))),
    )


@pair
def detr_original_to_hf_with_new_head():
    """A class of our own with DETR's names and order to that of transformers, with new classes."""
    sizes = {"d_model": 32, "num_queries": 10, "encoder_layers": 2, "decoder_layers": 2}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_ffn_dim": 80, f"{side}_attention_heads": 4}
    backbone = {"backbone": "resnet18", "backbone_kwargs": {"channels": (8, 16, 24, 48)}}
    config = hf.DetrConfig(**sizes, **backbone, use_pretrained_backbone=False, num_labels=5)
    frozen = r"backbone.*\.(weight|bias)$"
    old = randomised(classes.with_parameters(classes.Detr(config), frozen))
    new = classes.with_parameters(hf.DetrForObjectDetection(config), frozen)
    state = renamed(
        split(old.state_dict(), "in_proj_", [f"{name}." for name in QKV]),
        ("^class_embed", None),
        ("^bbox_embed", "bbox_predictor"),
        ("^query_embed", "model.query_position_embeddings"),
        ("^input_proj", "model.input_projection"),
        ("^backbone.0.body", "model.backbone.conv_encoder.model"),
        ("^transformer", "model"),
        ("multihead_attn", "encoder_attn"),
        ("linear", "fc"),
        ("norm1", "self_attn_layer_norm"),
        ("(decoder.*)norm2", r"\1encoder_attn_layer_norm"),
        ("norm[23]", "final_layer_norm"),
        (r"decoder\.norm", "decoder.layernorm"),
    )
    filled(new, state | new.class_labels_classifier.state_dict(prefix="class_labels_classifier."))
    return Pair(
        old,
        new,
        lambda: old(IMAGES),
        lambda: new(IMAGES).pred_boxes,
        fresh=("^class_labels_classifier",),
    )


@pair
def beit_timm_to_hf():
    """timm's BEiT, with one qkv kernel and biases for query and value, to that of transformers."""
    sizes = {"img_size": 128, "patch_size": 32, "embed_dim": 40, "depth": 3, "num_heads": 5}
    options = {"use_abs_pos_emb": False, "use_rel_pos_bias": True, "init_values": 0.1}
    old = randomised(timm.models.Beit(**sizes, **options, num_classes=7))
    sizes = {"image_size": 128, "patch_size": 32, "hidden_size": 40, "intermediate_size": 160}
    sizes |= {"num_hidden_layers": 3, "num_attention_heads": 5, "layer_norm_eps": 1e-6}
    config = hf.BeitConfig(**sizes, use_relative_position_bias=True, num_labels=7)
    state = renamed(
        split(old.state_dict(), "qkv", ("query", "key", "value")),
        ("^cls_token", "beit.embeddings.cls_token"),
        ("^patch_embed.proj", "beit.embeddings.patch_embeddings.projection"),
        ("^blocks", "beit.encoder.layer"),
        ("gamma", "lambda"),
        ("q_bias", "query.bias"),
        ("v_bias", "value.bias"),
        ("attn.relative", "attn.relative_position_bias.relative"),
        ("attn.proj", "attention.output.dense"),
        ("attn", "attention.attention"),
        ("norm1", "layernorm_before"),
        ("norm2", "layernorm_after"),
        ("mlp.fc1", "intermediate.dense"),
        ("mlp.fc2", "output.dense"),
        ("^fc_norm", "beit.pooler.layernorm"),
        ("^head", "classifier"),
    )
    return _same_call(old, filled(hf.BeitForImageClassification(config), state), IMAGES)


@pair
def siglip_hf_to_timm():
    """SigLIP's image tower to timm's, whose attention pool has q and kv where it has in_proj."""
    sizes = {"image_size": 128, "patch_size": 16, "hidden_size": 56, "intermediate_size": 168}
    config = hf.SiglipVisionConfig(**sizes, num_hidden_layers=3, num_attention_heads=4)
    old = randomised(hf.SiglipVisionModel(config))
    sizes = {"img_size": 128, "embed_dim": 56, "depth": 3, "num_heads": 4, "mlp_ratio": 3}
    new = timm.models.VisionTransformer(
        **sizes, num_classes=0, class_token=False, global_pool="map", act_layer="gelu_tanh"
    )
    state = split(fused(old.state_dict(), QKV, "qkv"), "in_proj_", ("q.", "kv."), (56, 112))
    state = renamed(
        changed(state, "position_embedding", lambda table: table[None]),
        (r"^vision_model\.", ""),
        ("embeddings.patch_embedding", "patch_embed.proj"),
        ("embeddings.position_embedding.weight", "pos_embed"),
        ("encoder.layers", "blocks"),
        ("self_attn", "attn"),
        ("out_proj", "proj"),
        ("(post_)?layer_?norm", "norm"),
        (r"^head(\.attention)?", "attn_pool"),
        ("probe", "latent"),
    )
    return Pair(old, filled(new, state), lambda: old(IMAGES).pooler_output, lambda: new(IMAGES))


@pair
def regnet_y_torchvision_to_timm():
    """torchvision's RegNetY, which defines each shortcut first, to timm's, which does so last."""
    widths = tv.regnet.BlockParams.from_init_params(9, 16, 9.0, 1.7, 8, se_ratio=0.25)
    old = _calibrated(randomised(tv.RegNet(widths, num_classes=7, stem_width=16)))
    config = timm.models.regnet.RegNetCfg(9, 16, 9.0, 1.7, 8, se_ratio=0.25, stem_width=16)
    state = renamed(
        old.state_dict(),
        (r"trunk_output.block(\d).block\d-(\d)", lambda m: f"s{m[1]}.b{int(m[2]) + 1}"),
        (r"\.0\.", ".conv."),
        (r"\.1\.", ".bn."),
        (r"\.f\.([abc])\.", lambda m: f".conv{' abc'.index(m[1])}."),
        (r"f\.se", "se"),
        ("proj", "downsample"),
        ("^fc", "head.fc"),
    )
    return _same_call(old, filled(timm.models.RegNet(config, num_classes=7), state), IMAGES)


@pair
def mobilevit_hf_to_timm():
    """The MobileViT of transformers, which mixes convolutions and attention, to timm's."""
    necks, widths = [8, 8, 16, 24, 32, 40, 96], [32, 48, 64]
    config = hf.MobileViTConfig(
        hidden_sizes=widths, neck_hidden_sizes=necks, expand_ratio=2.0, num_labels=7
    )
    old = _calibrated(randomised(hf.MobileViTForImageClassification(config)))
    parts = timm.models.mobilevit
    stages = [parts._inverted_residual_block(*stage, 2.0) for stage in ((1, 8, 1), (3, 16, 2))]
    for neck, width, depth in zip(necks[3:6], widths, (2, 4, 3), strict=True):
        stages.append(parts._mobilevit_block(1, neck, 2, width, depth, 2, 2.0))
    stem = {"stem_chs": 8, "stem_type": "3x3", "stem_pool": ""}
    config = timm.models.ByoModelCfg(
        stages, **stem, downsample="", act_layer="silu", num_features=96
    )
    state = renamed(
        fused(old.state_dict(), ("query", "key", "value"), "qkv"),
        (r"^mobilevit\.", ""),
        ("conv_stem", "stem"),
        ("conv_1x1_exp", "final_conv"),
        (r"encoder.layer.([234])\.(?!down)", r"stages.\1.1."),
        (r"encoder.layer.(\d).downsampling_layer", r"stages.\1.0"),
        ("encoder.layer", "stages"),
        (r"\.layer\.", "."),
        ("conv_1x1.convolution", "conv_1x1"),
        ("convolution", "conv"),
        ("normalization", "bn"),
        ("expand_1x1", "conv1_1x1"),
        ("conv_3x3", "conv2_kxk"),
        ("reduce_1x1", "conv3_1x1"),
        ("attention.attention", "attn"),
        ("attention.output.dense", "attn.proj"),
        ("intermediate.dense", "mlp.fc1"),
        ("output.dense", "mlp.fc2"),
        ("layernorm_before", "norm1"),
        ("layernorm_after", "norm2"),
        ("layernorm", "norm"),
        ("conv_projection", "conv_proj"),
        ("fusion", "conv_fusion"),
        ("classifier", "head.fc"),
    )
    return _same_call(old, filled(timm.models.ByobNet(config, num_classes=7), state), IMAGES)


@pair
def levit_timm_to_hf():
    """timm's LeViT to that of transformers, which downsamples at a stage's end, not its start."""
    widths, depths, heads = (32, 48, 64), (2, 2, 2), (2, 3, 4)
    old = timm.models.levit.LevitDistilled(
        img_size=128, embed_dim=widths, key_dim=8, depth=depths, num_heads=heads, num_classes=7
    )
    sizes = {"hidden_sizes": widths, "depths": depths, "num_attention_heads": heads}
    config = hf.LevitConfig(128, **sizes, key_dim=[8] * 3, num_labels=7)
    state = renamed(
        _calibrated(randomised(old)).state_dict(),
        (r"stem.conv(\d).linear", r"stem.conv\1.convolution"),
        ("stem.conv", "levit.patch_embeddings.embedding_layer_"),
        (r"blocks.(\d).attn", lambda m: f"layers.{2 * int(m[1])}.module"),
        (r"blocks.(\d).mlp", lambda m: f"layers.{2 * int(m[1]) + 1}.module"),
        (r"(\d).downsample.attn_downsample", lambda m: f"{int(m[1]) - 1}.layers.4"),
        (r"(\d).downsample.mlp", lambda m: f"{int(m[1]) - 1}.layers.5.module"),
        ("^stages", "levit.encoder.stages"),
        ("qkv", "queries_keys_values"),
        ("kv", "keys_values"),
        (r"q\.ln", "queries"),
        (r"proj\.ln", "projection"),
        ("ln1", "linear_up"),
        ("ln2", "linear_down"),
        (r"\.bn\.", ".batch_norm."),
        ("^head_dist", "classifier_distill"),
        ("^head", "classifier"),
    )
    new = hf.LevitForImageClassificationWithTeacher(config)
    return _same_call(old, filled(new, state), IMAGES)
