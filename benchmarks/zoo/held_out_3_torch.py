"""The third held-out set: pairs of two torch models, written without sight of tensorkeep."""

from collections import OrderedDict

import torch
import transformers as hf
from pairs import Pair, pair, randomised
from timm.models import metaformer, swin_transformer, vgg, vision_transformer
from torch import nn
from torch.nn import functional as F
from torch_filling import changed, config_json, filled, fused, noise, renamed, split
from torchvision import models as tv

TOKENS = torch.randint(3, 150, (3, 14), generator=torch.Generator().manual_seed(3))
IMAGES = noise(4, 3, 64, 64)
QKV = ("q_proj", "k_proj", "v_proj")
LONG_QKV = ("attention.query", "attention.key", "attention.value")
LLAMA = {"vocab_size": 150, "hidden_size": 64, "num_hidden_layers": 3, "intermediate_size": 176}
LLAMA |= {"num_attention_heads": 8, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}


class Box(nn.Module):
    """A module with the given children and parameters, defined in the given order."""

    def __init__(self, **members):
        super().__init__()
        for name, member in members.items():
            setattr(self, name, member)


def repeat(count, make):
    return nn.ModuleList(make() for _ in range(count))


def plain(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def table(*shape):
    return nn.Parameter(torch.zeros(shape))


def heads(x, count):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def attend(q, k, v, causal=False):
    x = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    return x.transpose(1, 2).flatten(2)


def rotary(x, interleaved, theta=1e4):
    size = x.shape[-1]
    angles = torch.arange(x.shape[-2])[:, None] * theta ** (-torch.arange(0, size, 2) / size)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    turned = a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()
    return torch.stack(turned, -1).flatten(-2) if interleaved else torch.cat(turned, -1)


def images(old, new, x=IMAGES, **options):
    """Pair two image models, with config.json beside those of transformers."""
    for side, model in (("beside_old", old), ("beside_new", new)):
        if isinstance(model, hf.PreTrainedModel):
            options[side] = config_json(model)

    def run(model):
        output = model(x)
        return getattr(output, "logits", output)

    return Pair(old, new, lambda: run(old), lambda: run(new), **options)


def to_hf(old, new, run_old, **options):
    return Pair(old, new, run_old, lambda: new(TOKENS)[0], beside_new=config_json(new), **options)


def with_fresh(model, state, pattern):
    return filled(model, state | renamed(model.state_dict(), (f"^(?!.*({pattern}))", None)))


def narrow_resnet(block, depths, width, **options):
    """torchvision's ResNet, with its stages made again by its own method at a smaller width."""
    model = tv.ResNet(block, [1] * 4, **options)
    model.conv1, model.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
    model.inplanes = width
    for n, depth in enumerate(depths):
        setattr(model, f"layer{n + 1}", model._make_layer(block, width << n, depth, 2 if n else 1))
    model.fc = nn.Linear(model.inplanes, 10)
    return model


@pair
def resnet18_torchvision_to_hf_with_new_head():
    """ResNet-18, whose blocks define the shortcut last in one library and first in the other."""
    old = randomised(narrow_resnet(tv.resnet.BasicBlock, [2] * 4, 8))
    state = renamed(
        old.state_dict(),
        ("^fc", None),
        ("^conv1", "resnet.embedder.embedder.convolution"),
        ("^bn1", "resnet.embedder.embedder.normalization"),
        (r"^layer(\d)", lambda m: f"resnet.encoder.stages.{int(m[1]) - 1}.layers"),
        (r"conv(\d)", lambda m: f"layer.{int(m[1]) - 1}.convolution"),
        (r"bn(\d)", lambda m: f"layer.{int(m[1]) - 1}.normalization"),
        ("downsample.0", "shortcut.convolution"),
        ("downsample.1", "shortcut.normalization"),
    )
    config = hf.ResNetConfig(3, 8, [8, 16, 32, 64], [2] * 4, "basic", num_labels=5)
    new = with_fresh(hf.ResNetForImageClassification(config), state, "classifier")
    trunk = nn.Sequential(*list(old.children())[:-1])
    runs = lambda: trunk(IMAGES), lambda: new.resnet(IMAGES).pooler_output
    return Pair(old, new, *runs, fresh=("^classifier",), beside_new=config_json(new))


class KuangliuBottleneck(nn.Module):
    def __init__(self, inputs, planes, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, planes, 1, bias=False), nn.BatchNorm2d(planes)
        self.conv2 = nn.Conv2d(planes, planes, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(planes)
        self.conv3 = nn.Conv2d(planes, 4 * planes, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(4 * planes)
        self.shortcut = nn.Sequential()
        if stride != 1 or inputs != 4 * planes:
            self.shortcut.append(nn.Conv2d(inputs, 4 * planes, 1, stride, bias=False))
            self.shortcut.append(nn.BatchNorm2d(4 * planes))

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()
        return (self.bn3(self.conv3(y)) + self.shortcut(x)).relu()


@pair
def cifar_resnet50_kuangliu_to_torchvision():
    """kuangliu's ResNet-50, saved inside DataParallel, to torchvision's with a stem for CIFAR."""
    net = nn.Sequential(OrderedDict(conv1=nn.Conv2d(3, 8, 3, 1, 1, bias=False)))
    net.bn1, net.relu, inputs = nn.BatchNorm2d(8), nn.ReLU(), 8
    for n, depth in enumerate((3, 4, 6, 3)):
        stage = nn.Sequential()
        for i in range(depth):
            stage.append(KuangliuBottleneck(inputs, 8 << n, 2 if n and not i else 1))
            inputs = 32 << n
        net.add_module(f"layer{n + 1}", stage)
    net.pool, net.flat, net.linear = nn.AvgPool2d(4), nn.Flatten(), nn.Linear(inputs, 10)
    old = randomised(Box(module=net))
    new = narrow_resnet(tv.resnet.Bottleneck, (3, 4, 6, 3), 8)
    new.conv1, new.maxpool = nn.Conv2d(3, 8, 3, 1, 1, bias=False), nn.Identity()
    filled(new, renamed(net.state_dict(), ("shortcut", "downsample"), ("linear", "fc")))
    x = noise(4, 3, 32, 32)
    return Pair(old, new, lambda: net(x), lambda: new(x))


@pair
def vgg16_bn_torchvision_to_timm():
    """VGG-16 with batch norms, whose two dense layers are convolutions in timm."""
    layout = [each if each == "M" else each // 16 for each in tv.vgg.cfgs["D"]]
    old = tv.VGG(tv.vgg.make_layers(layout, batch_norm=True), 10, init_weights=False)
    for n, sizes in ((0, (32 * 49, 256)), (3, (256, 256)), (6, (256, 10))):
        old.classifier[n] = nn.Linear(*sizes)
    new = vgg.VGG(layout, 10, norm_layer=nn.BatchNorm2d)
    new.pre_logits, new.head.fc = vgg.ConvMlp(32, 256, 7), nn.Linear(256, 10)
    state = renamed(
        randomised(old).state_dict(),
        ("classifier.0", "pre_logits.fc1"),
        ("classifier.3", "pre_logits.fc2"),
        ("classifier.6", "head.fc"),
    )
    state = changed(state, "fc1.weight", lambda x: x.reshape(256, 32, 7, 7))
    state = changed(state, "fc2.weight", lambda x: x[..., None, None])
    return images(old, filled(new, state), noise(2, 3, 224, 224))


@pair
def vit_hf_to_torchvision():
    """ViT, from separate projections to those that nn.MultiheadAttention packs."""
    config = hf.ViTConfig(48, 3, 4, 192, image_size=64, num_labels=10, layer_norm_eps=1e-6)
    old = randomised(hf.ViTForImageClassification(config))
    state = renamed(
        fused(old.state_dict(), LONG_QKV, "in_proj"),
        ("vit.embeddings.cls_token", "class_token"),
        ("vit.embeddings.position_embeddings", "encoder.pos_embedding"),
        ("vit.embeddings.patch_embeddings.projection", "conv_proj"),
        (r"vit.encoder.layer\.", "encoder.layers.encoder_layer_"),
        (r"attention.in_proj\.", "self_attention.in_proj_"),
        ("attention.output.dense", "self_attention.out_proj"),
        ("intermediate.dense", "mlp.0"),
        ("output.dense", "mlp.3"),
        ("layernorm_before", "ln_1"),
        ("layernorm_after", "ln_2"),
        ("vit.layernorm", "encoder.ln"),
        ("classifier", "heads.head"),
    )
    return images(old, filled(tv.VisionTransformer(64, 16, 3, 4, 48, 192, num_classes=10), state))


@pair
def vit_lucidrains_to_timm():
    """vit-pytorch 0.x, which flattens each patch with its channels last, to timm's convolution."""

    def block():
        attention = Box(to_qkv=plain(64, 192), to_out=nn.Sequential(nn.Linear(64, 64)))
        net = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Dropout(), nn.Linear(128, 64))
        return nn.ModuleList(Box(norm=nn.LayerNorm(64), fn=f) for f in (attention, Box(net=net)))

    old = Box(
        to_patch_embedding=nn.Sequential(nn.Identity(), nn.Linear(48, 64)),
        pos_embedding=table(1, 65, 64),
        cls_token=table(1, 1, 64),
        transformer=Box(layers=repeat(4, block)),
        mlp_head=nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 10)),
    )
    pixels = noise(4, 3, 32, 32)

    def run():
        x = pixels.reshape(4, 3, 8, 4, 8, 4).permute(0, 2, 4, 3, 5, 1).reshape(4, 64, 48)
        x = torch.cat([old.cls_token.expand(4, 1, 64), old.to_patch_embedding(x)], 1)
        x = x + old.pos_embedding
        for a, f in old.transformer.layers:
            x = x + a.fn.to_out(attend(*(heads(y, 4) for y in a.fn.to_qkv(a.norm(x)).chunk(3, -1))))
            x = x + f.fn.net(f.norm(x))
        return old.mlp_head(x[:, 0])

    state = renamed(
        randomised(old).state_dict(),
        ("to_patch_embedding.1", "patch_embed.proj"),
        ("pos_embedding", "pos_embed"),
        ("transformer.layers", "blocks"),
        (r"0\.norm\.", "norm1."),
        (r"1\.norm\.", "norm2."),
        ("0.fn.to_qkv", "attn.qkv"),
        ("0.fn.to_out.0", "attn.proj"),
        ("1.fn.net.0", "mlp.fc1"),
        ("1.fn.net.3", "mlp.fc2"),
        ("mlp_head.0", "norm"),
        ("mlp_head.1", "head"),
    )
    state = changed(state, "embed.proj.w", lambda x: x.reshape(64, 4, 4, 3).permute(0, 3, 1, 2))
    sizes = {"embed_dim": 64, "depth": 4, "num_heads": 4, "mlp_ratio": 2, "qkv_bias": False}
    new = vision_transformer.VisionTransformer(32, 4, 3, 10, **sizes, norm_layer=nn.LayerNorm)
    filled(new, state)
    return Pair(old, new, run, lambda: new(pixels))


@pair
def swin_hf_to_timm():
    """Swin, whose merging layers end a stage in transformers and begin the next in timm."""
    sizes = {"embed_dim": 12, "depths": (2, 2, 4, 2), "num_heads": (1, 2, 4, 8), "window_size": 4}
    old = randomised(hf.SwinForImageClassification(hf.SwinConfig(128, **sizes, num_labels=10)))
    state = renamed(
        fused(old.state_dict(), ("self.query", "self.key", "self.value"), "self.qkv"),
        ("position_index", None),
        ("swin.embeddings.patch_embeddings.projection", "patch_embed.proj"),
        ("swin.embeddings.norm", "patch_embed.norm"),
        ("swin.encoder.", ""),
        (r"(\d).downsample", lambda m: f"{int(m[1]) + 1}.downsample"),
        ("attention.self", "attn"),
        ("attention.output.dense", "attn.proj"),
        ("intermediate.dense", "mlp.fc1"),
        ("output.dense", "mlp.fc2"),
        ("layernorm_before", "norm1"),
        ("layernorm_after", "norm2"),
        ("swin.layernorm", "norm"),
        ("classifier", "head.fc"),
    )
    new = swin_transformer.SwinTransformer(128, num_classes=10, **sizes)
    return images(old, filled(new, state), noise(2, 3, 128, 128))


@pair
def poolformer_hf_to_timm():
    """PoolFormer, whose patch embeddings are one list in transformers and in the stages in timm."""
    dims, depths = [8, 16, 40, 64], [2, 2, 6, 2]
    config = hf.PoolFormerConfig(depths=depths, hidden_sizes=dims, num_labels=10)
    old = randomised(hf.PoolFormerForImageClassification(config))
    state = renamed(
        old.state_dict(),
        ("poolformer.encoder.", ""),
        ("patch_embeddings.0.projection", "stem.conv"),
        (r"patch_embeddings.(\d).projection", r"stages.\1.downsample.conv"),
        (r"^block.(\d)", r"stages.\1.blocks"),
        (r"layer_scale_(\d)", r"layer_scale\1.scale"),
        ("before_norm", "norm1"),
        ("after_norm", "norm2"),
        ("output.conv", "mlp.fc"),
        ("^norm", "head.norm"),
        ("classifier", "head.fc"),
    )
    options = {"downsample_norm": None, "mlp_act": nn.GELU, "mlp_bias": True, "use_mlp_head": False}
    options |= {"layer_scale_init_values": 1e-5, "res_scale_init_values": None}
    options |= {"norm_layers": metaformer.GroupNorm1, "num_classes": 10}
    new = metaformer.MetaFormer(depths=depths, dims=dims, **options)
    filled(new, state)

    # The libraries differ in how the last norm and the pooling go together; the weights do not.
    def last(x):
        return F.group_norm(x, 1, new.head.norm.weight, new.head.norm.bias).mean((2, 3))

    runs = lambda: old(IMAGES)[0], lambda: new.head.fc(last(new.forward_features(IMAGES)))
    return Pair(old, new, *runs, beside_old=config_json(old))


@pair
def mingpt_to_hf_gpt2():
    """The minGPT of 2020, which defines key before query and keeps a mask, to an untied GPT-2."""

    def block():
        attn = Box(**{name: nn.Linear(48, 48) for name in ("key", "query", "value", "proj")})
        attn.register_buffer("mask", torch.ones(1, 1, 32, 32).tril())
        mlp = nn.Sequential(nn.Linear(48, 192), nn.GELU(), nn.Linear(192, 48))
        return Box(ln1=nn.LayerNorm(48), ln2=nn.LayerNorm(48), attn=attn, mlp=mlp)

    old = Box(tok_emb=nn.Embedding(150, 48), pos_emb=table(1, 32, 48), blocks=repeat(3, block))
    old.ln_f, old.head = nn.LayerNorm(48), plain(48, 150)

    def run():
        x = old.tok_emb(TOKENS) + old.pos_emb[:, :14]
        for b in old.blocks:
            qkv = (heads(f(b.ln1(x)), 4) for f in (b.attn.query, b.attn.key, b.attn.value))
            x = x + b.attn.proj(attend(*qkv, causal=True))
            x = x + b.mlp(b.ln2(x))
        return old.head(old.ln_f(x))

    state = fused(randomised(old).state_dict(), ("query", "key", "value"), "c_attn")
    state = renamed(
        changed(state, "pos_emb", lambda x: x[0]),
        ("mask", None),
        ("tok_emb", "wte"),
        ("pos_emb", "wpe.weight"),
        ("blocks", "h"),
        (r"ln(\d)", r"ln_\1"),
        ("attn.proj", "attn.c_proj"),
        ("mlp.0", "mlp.c_fc"),
        ("mlp.2", "mlp.c_proj"),
        ("^(?!head)", "transformer."),
        ("^head", "lm_head"),
    )
    config = hf.GPT2Config(150, 32, 48, 3, 4, activation_function="gelu", tie_word_embeddings=False)
    new = filled(hf.GPT2LMHeadModel(config), changed(state, r"\.c_\w+\.weight", torch.t))
    return to_hf(old, new, run)


@pair
def annotated_transformer_to_torch():
    """The Annotated Transformer to nn.Transformer, as PyTorch's translation tutorial wraps it."""

    def norm():
        return Box(a_2=table(48), b_2=table(48))

    def attention():
        return Box(linears=repeat(4, lambda: nn.Linear(48, 48)))

    def stack(*names):
        def layer():
            return Box(
                **{name: attention() for name in names},
                feed_forward=Box(w_1=nn.Linear(48, 192), w_2=nn.Linear(192, 48)),
                sublayer=repeat(len(names) + 1, lambda: Box(norm=norm())),
            )

        return Box(layers=repeat(3, layer), norm=norm())

    angles = torch.arange(64)[:, None] * 1e4 ** (-torch.arange(0, 48, 2) / 48)
    waves = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)

    def embed(size):
        positions = Box()
        positions.register_buffer("pe", waves[None].clone())
        return nn.Sequential(Box(lut=nn.Embedding(size, 48)), positions)

    old = Box(encoder=stack("self_attn"), decoder=stack("self_attn", "src_attn"))
    old.src_embed, old.tgt_embed, old.generator = (
        embed(170),
        embed(150),
        Box(proj=nn.Linear(48, 150)),
    )
    randomised(old)
    for name, tensor in old.named_parameters():
        if name.endswith("b_2"):
            tensor.data.sub_(1)

    def normed(n, x):
        return F.layer_norm(x, (48,), n.a_2, n.b_2)

    def through(half, x, memory=None):
        def mix(a, x, source, causal=False):
            qkv = (heads(f(y), 4) for f, y in zip(a.linears, (x, source, source), strict=False))
            return a.linears[3](attend(*qkv, causal))

        for b in half.layers:
            y = normed(b.sublayer[0].norm, x)
            x = x + mix(b.self_attn, y, y, memory is not None)
            if memory is not None:
                x = x + mix(b.src_attn, normed(b.sublayer[1].norm, x), memory)
            x = x + b.feed_forward.w_2(b.feed_forward.w_1(normed(b.sublayer[-1].norm, x)).relu())
        return normed(half.norm, x)

    def placed(embedding, tokens):
        return embedding(tokens) * 48**0.5 + waves[:14]

    def run_old():
        memory = through(old.encoder, placed(old.src_embed[0].lut, TOKENS))
        target = placed(old.tgt_embed[0].lut, TOKENS.flip(1))
        return old.generator.proj(through(old.decoder, target, memory))

    new = Box(
        transformer=nn.Transformer(48, 4, 3, 3, 192, batch_first=True, norm_first=True),
        generator=nn.Linear(48, 150),
        src_tok_emb=Box(embedding=nn.Embedding(170, 48)),
        tgt_tok_emb=Box(embedding=nn.Embedding(150, 48)),
    )
    state = renamed(
        fused(old.state_dict(), [f"linears.{n}." for n in range(3)], "in_proj_"),
        (r"\.pe$", None),
        ("linears.3", "out_proj"),
        ("src_attn", "multihead_attn"),
        ("feed_forward.w_", "linear"),
        (r"sublayer.(\d).norm", lambda m: f"norm{int(m[1]) + 1}"),
        ("a_2", "weight"),
        ("b_2", "bias"),
        ("^(encoder|decoder)", r"transformer.\1"),
        ("_embed.0.lut", "_tok_emb.embedding"),
        ("generator.proj", "generator"),
    )
    filled(new, state)

    def run_new():
        source = placed(new.src_tok_emb.embedding, TOKENS)
        target = placed(new.tgt_tok_emb.embedding, TOKENS.flip(1))
        mask = nn.Transformer.generate_square_subsequent_mask(14)
        return new.generator(new.transformer(source, target, tgt_mask=mask))

    return Pair(old, new, run_old, run_new)


def rms():
    return nn.RMSNorm(64, 1e-5)


def swiglu(f, x):
    return f.w2(F.silu(f.w1(x)) * f.w3(x))


LLAMA_NAMES = (
    ("tok_embeddings", "embed_tokens"),
    ("attention_norm", "input_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    (r"attention\.w([qkvo])\.", r"self_attn.\1_proj."),
    ("^output", "lm_head"),
)


@pair
def internlm2_to_llama():
    """InternLM2, whose wqkv holds each group's queries, key and value together, to Llama."""

    def block():
        return Box(
            attention=Box(wqkv=plain(64, 96), wo=plain(64, 64)),
            feed_forward=Box(w1=plain(64, 176), w3=plain(64, 176), w2=plain(176, 64)),
            attention_norm=rms(),
            ffn_norm=rms(),
        )

    model = Box(tok_embeddings=nn.Embedding(150, 64), layers=repeat(3, block), norm=rms())
    old = randomised(Box(model=model, output=plain(64, 150)))

    def run():
        x = model.tok_embeddings(TOKENS)
        for b in model.layers:
            qkv = b.attention.wqkv(b.attention_norm(x)).unflatten(-1, (2, 6, 8))
            q, k, v = (y.flatten(2, 3).transpose(1, 2) for y in qkv.split((4, 1, 1), 3))
            x = x + b.attention.wo(attend(rotary(q, False, 1e6), rotary(k, False, 1e6), v, True))
            x = x + swiglu(b.feed_forward, b.ffn_norm(x))
        return old.output(model.norm(x))

    state = renamed(
        split(old.state_dict(), "wqkv", ("wq", "wk", "wv"), (32, 8, 8), groups=2),
        *LLAMA_NAMES,
        ("feed_forward.w1", "mlp.gate_proj"),
        ("feed_forward.w3", "mlp.up_proj"),
        ("feed_forward.w2", "mlp.down_proj"),
    )
    new = filled(hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA, rope_theta=1e6)), state)
    config = LLAMA | {"architectures": ["InternLM2ForCausalLM"], "model_type": "internlm2"}
    config |= {"bias": False, "hidden_act": "silu", "rope_theta": 1e6, "tie_word_embeddings": False}
    return to_hf(old, new, run, beside_old={"config.json": config})


@pair
def chatglm_to_hf_glm():
    """ChatGLM's remote code to the GLM of transformers, which splits only query_key_value."""

    def block():
        return Box(
            input_layernorm=rms(),
            self_attention=Box(query_key_value=nn.Linear(64, 96), dense=plain(64, 64)),
            post_attention_layernorm=rms(),
            mlp=Box(dense_h_to_4h=plain(64, 432), dense_4h_to_h=plain(216, 64)),
        )

    model = Box(
        embedding=Box(word_embeddings=nn.Embedding(150, 64)),
        rotary_pos_emb=Box(),
        encoder=Box(layers=repeat(3, block), final_layernorm=rms()),
        output_layer=plain(64, 150),
    )
    model.rotary_pos_emb.register_buffer("inv_freq", 1e4 ** (-torch.arange(0, 4, 2) / 4))
    old = randomised(Box(transformer=model))

    def turned(x):
        return torch.cat([rotary(x[..., :4], True), x[..., 4:]], -1)

    def run():
        x = model.embedding.word_embeddings(TOKENS)
        for b in model.encoder.layers:
            qkv = heads(b.self_attention.query_key_value(b.input_layernorm(x)), 12)
            q, k, v = qkv.split((8, 2, 2), 1)
            x = x + b.self_attention.dense(attend(turned(q), turned(k), v, True))
            gate, up = b.mlp.dense_h_to_4h(b.post_attention_layernorm(x)).chunk(2, -1)
            x = x + b.mlp.dense_4h_to_h(F.silu(gate) * up)
        return model.output_layer(model.encoder.final_layernorm(x))

    state = renamed(
        split(old.state_dict(), "query_key_value", QKV, (64, 16, 16)),
        ("inv_freq", None),
        ("transformer.embedding.word_embeddings", "model.embed_tokens"),
        ("transformer.output_layer", "lm_head"),
        ("transformer.encoder", "model"),
        ("final_layernorm", "norm"),
        ("self_attention", "self_attn"),
        ("dense_h_to_4h", "gate_up_proj"),
        ("dense_4h_to_h", "down_proj"),
        ("dense", "o_proj"),
    )
    config = hf.GlmConfig(**LLAMA | {"intermediate_size": 216}, head_dim=8, pad_token_id=0)
    new = filled(hf.GlmForCausalLM(config), state)
    config = {"architectures": ["ChatGLMModel"], "model_type": "chatglm", "add_qkv_bias": True}
    config |= {"add_bias_linear": False, "ffn_hidden_size": 216, "hidden_size": 64}
    config |= {"kv_channels": 8, "multi_query_attention": True, "multi_query_group_num": 2}
    config |= {"num_attention_heads": 8, "num_layers": 3, "padded_vocab_size": 150}
    config |= {"original_rope": True, "rmsnorm": True, "layernorm_epsilon": 1e-5}
    return to_hf(old, new, run, beside_old={"config.json": config})


@pair
def mixtral_reference_to_hf():
    """Mixtral in mistral-inference, whose rotary pairs are neighbours, to transformers."""

    def block():
        def expert():
            return Box(w1=plain(64, 224), w2=plain(224, 64), w3=plain(64, 224))

        return Box(
            attention=Box(wq=plain(64, 64), wk=plain(64, 16), wv=plain(64, 16), wo=plain(64, 64)),
            attention_norm=rms(),
            ffn_norm=rms(),
            feed_forward=Box(experts=repeat(4, expert), gate=plain(64, 4)),
        )

    old = Box(tok_embeddings=nn.Embedding(150, 64), norm=rms(), output=plain(64, 150))
    old.layers = repeat(2, block)

    def run():
        x = old.tok_embeddings(TOKENS)
        for b in old.layers:
            a, y = b.attention, b.attention_norm(x)
            q, k = rotary(heads(a.wq(y), 8), True, 1e6), rotary(heads(a.wk(y), 2), True, 1e6)
            x = x + a.wo(attend(q, k, heads(a.wv(y), 2), True))
            y = b.ffn_norm(x)
            scores, chosen = b.feed_forward.gate(y).topk(2)
            shares = torch.zeros(3, 14, 4).scatter(-1, chosen, scores.softmax(-1))
            for n, expert in enumerate(b.feed_forward.experts):
                x = x + shares[..., n, None] * swiglu(expert, y)
        return old.output(old.norm(x))

    def halves(x):
        return x.unflatten(0, (-1, 4, 2)).transpose(1, 2).flatten(0, 2)

    state = renamed(
        changed(randomised(old).state_dict(), r"\.w[qk]\.", halves),
        *LLAMA_NAMES,
        ("feed_forward", "block_sparse_moe"),
        ("^(?!lm_head)", "model."),
    )
    sizes = LLAMA | {"intermediate_size": 224, "num_hidden_layers": 2, "num_local_experts": 4}
    new = filled(hf.MixtralForCausalLM(hf.MixtralConfig(**sizes)), state)
    params = {"dim": 64, "n_layers": 2, "head_dim": 8, "hidden_dim": 224, "n_heads": 8}
    params |= {"n_kv_heads": 2, "norm_eps": 1e-5, "vocab_size": 150, "rope_theta": 1e6}
    params |= {"moe": {"num_experts_per_tok": 2, "num_experts": 4}}
    return to_hf(old, new, run, beside_old={"params.json": params})


@pair
def whisper_hf_to_openai():
    """A Whisper tuned in transformers, back to the names and order of OpenAI's package."""
    sizes = {"d_model": 48, "num_mel_bins": 20, "max_source_positions": 30}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_ffn_dim": 192, f"{side}_attention_heads": 4, f"{side}_layers": 2}
    ids = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = hf.WhisperConfig(150, **sizes, **ids, max_target_positions=24)
    old = randomised(hf.WhisperForConditionalGeneration(config))

    def block(*names):
        b, square = Box(), lambda: nn.Linear(48, 48)
        for name in names:
            b.add_module(name, Box(query=square(), key=plain(48, 48), value=square(), out=square()))
            b.add_module(f"{name}_ln", nn.LayerNorm(48))
        b.mlp = nn.Sequential(nn.Linear(48, 192), nn.GELU(), nn.Linear(192, 48))
        b.mlp_ln = nn.LayerNorm(48)
        return b

    encoder = Box(conv1=nn.Conv1d(20, 48, 3, 1, 1), conv2=nn.Conv1d(48, 48, 3, 2, 1))
    # OpenAI keeps this table in a buffer. A parameter has the same key, and is randomised.
    encoder.positional_embedding = table(30, 48)
    encoder.blocks, encoder.ln_post = repeat(2, lambda: block("attn")), nn.LayerNorm(48)
    decoder = Box(token_embedding=nn.Embedding(150, 48), positional_embedding=table(24, 48))
    decoder.blocks, decoder.ln = repeat(2, lambda: block("attn", "cross_attn")), nn.LayerNorm(48)
    state = renamed(
        old.state_dict(),
        ("^proj_out", None),
        (r"^model\.", ""),
        ("embed_positions.weight", "positional_embedding"),
        ("embed_tokens", "token_embedding"),
        ("encoder.layer_norm", "encoder.ln_post"),
        ("decoder.layer_norm", "decoder.ln"),
        ("layers", "blocks"),
        ("final_layer_norm", "mlp_ln"),
        ("_layer_norm", "_ln"),
        ("self_attn", "attn"),
        ("encoder_attn", "cross_attn"),
        *zip(
            (*QKV, "out_proj", "fc1", "fc2"),
            ("query", "key", "value", "out", "mlp.0", "mlp.2"),
            strict=False,
        ),
    )
    new, mel = filled(Box(encoder=encoder, decoder=decoder), state), noise(3, 20, 60)

    def through(blocks, x, audio=None):
        def mix(a, x, y, causal=False):
            qkv = a.query(x), a.key(y), a.value(y)
            return a.out(attend(*(heads(each, 4) for each in qkv), causal))

        for b in blocks:
            x = x + mix(b.attn, b.attn_ln(x), b.attn_ln(x), audio is not None)
            if audio is not None:
                x = x + mix(b.cross_attn, b.cross_attn_ln(x), audio)
            x = x + b.mlp(b.mlp_ln(x))
        return x

    def run():
        x = F.gelu(encoder.conv2(F.gelu(encoder.conv1(mel)))).mT + encoder.positional_embedding
        audio = encoder.ln_post(through(encoder.blocks, x))
        x = decoder.token_embedding(TOKENS) + decoder.positional_embedding[:14]
        return decoder.ln(through(decoder.blocks, x, audio)) @ decoder.token_embedding.weight.T

    def run_old():
        return old(mel, decoder_input_ids=TOKENS)[0]

    return Pair(old, new, run_old, run, beside_old=config_json(old))


def double_conv(inputs, outputs):
    return [
        layer
        for width in (inputs, outputs)
        for layer in (
            nn.Conv2d(width, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
        )
    ]


@pair
def unet_milesial_to_module_lists():
    """milesial's U-Net to a user's rewrite with lists of encoders, upsamplers and decoders."""

    def double(*sizes):
        return nn.Sequential(OrderedDict(double_conv=nn.Sequential(*double_conv(*sizes))))

    widths = (4, 8, 16, 32)
    old = Box(inc=double(3, 4))
    for n, w in enumerate(widths, 1):
        old.add_module(
            f"down{n}", Box(maxpool_conv=nn.Sequential(nn.MaxPool2d(2), double(w, 2 * w)))
        )
    for n, w in enumerate(widths[::-1], 1):
        old.add_module(f"up{n}", Box(up=nn.ConvTranspose2d(2 * w, w, 2, 2), conv=double(2 * w, w)))
    old.outc = Box(conv=nn.Conv2d(4, 2, 1))

    def run_old():
        skips = [old.inc(IMAGES)]
        for n in range(1, 5):
            skips.append(getattr(old, f"down{n}").maxpool_conv(skips[-1]))
        x = skips.pop()
        for up in (old.up1, old.up2, old.up3, old.up4):
            x = up.conv(torch.cat([skips.pop(), up.up(x)], 1))
        return old.outc.conv(x)

    names = ("conv1", "norm1", "act1", "conv2", "norm2", "act2")

    def block(*sizes):
        return nn.Sequential(OrderedDict(zip(names, double_conv(*sizes), strict=False)))

    new = Box(
        encoders=nn.ModuleList(block(a, b) for a, b in zip((3, *widths), widths, strict=False)),
        bottleneck=block(32, 64),
        upsamplers=nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[::-1]),
        decoders=nn.ModuleList(block(2 * w, w) for w in widths[::-1]),
        head=nn.Conv2d(4, 2, 1),
    )

    def run_new():
        x, skips = IMAGES, []
        for encoder in new.encoders:
            skips.append(encoder(x))
            x = F.max_pool2d(skips[-1], 2)
        x = new.bottleneck(x)
        for up, decoder in zip(new.upsamplers, new.decoders, strict=False):
            x = decoder(torch.cat([skips.pop(), up(x)], 1))
        return new.head(x)

    state = renamed(
        randomised(old).state_dict(),
        (r"double_conv.(\d)", lambda m: names[int(m[1])]),
        ("^inc", "encoders.0"),
        ("down4.maxpool_conv.1", "bottleneck"),
        (r"down(\d).maxpool_conv.1", r"encoders.\1"),
        (r"up(\d).up", lambda m: f"upsamplers.{int(m[1]) - 1}"),
        (r"up(\d).conv", lambda m: f"decoders.{int(m[1]) - 1}"),
        ("outc.conv", "head"),
    )
    return Pair(old, filled(new, state), run_old, run_new)


@pair
def cnn_with_norms_and_dropout_inserted():
    """A user's Sequential CNN, split in two, with new norms and dropout that shift its numbers."""

    def features(improved):
        layers = nn.Sequential()
        for inputs, width in ((3, 8), (8, 16), (16, 32)):
            for each in (inputs, width):
                layers.append(nn.Conv2d(each, width, 3, padding=1))
                layers.extend([nn.BatchNorm2d(width, eps=1e-12)] * improved + [nn.ReLU()])
            layers.extend([nn.MaxPool2d(2)] + [nn.Dropout(0.25)] * improved)
        return layers

    def classifier(improved):
        layers = nn.Sequential(nn.Flatten())
        for inputs in (512, 64, 64):
            layers.extend([nn.Linear(inputs, 64), nn.ReLU()] + [nn.Dropout()] * improved)
        return layers.append(nn.Linear(64, 10))

    old = randomised(nn.Sequential(*features(False), *classifier(False)))
    new = nn.Sequential(OrderedDict(features=features(True), classifier=classifier(True))).eval()

    def weighted(model):
        return [m for m in model.modules() if isinstance(m, nn.Conv2d | nn.Linear)]

    for source, target in zip(weighted(old), weighted(new), strict=True):
        target.load_state_dict(source.state_dict())
    norms = [name for name, m in new.named_modules() if isinstance(m, nn.BatchNorm2d)]
    fresh = tuple("^" + name.replace(".", r"\.") + r"\." for name in norms)
    return images(old, new, noise(4, 3, 32, 32), fresh=fresh)


@pair
def seq2seq_gru_renamed_and_wrapped():
    """A user's flat GRU translator with attention, made an encoder and a decoder in a wrapper."""

    def gru(inputs):
        return nn.GRU(inputs, 48, 2, batch_first=True)

    old = Box(
        src_emb=nn.Embedding(150, 32),
        trg_emb=nn.Embedding(180, 32),
        enc_gru=gru(32),
        dec_gru=gru(32),
        W_q=plain(48, 48),
        W_k=plain(48, 48),
        v=plain(48, 1),
        fc1=nn.Linear(96, 48),
        fc2=nn.Linear(48, 180),
    )
    attention = Box(key_layer=plain(48, 48), query_layer=plain(48, 48), energy_layer=plain(48, 1))
    encoder = Box(embedding=nn.Embedding(150, 32), rnn=gru(32))
    decoder = Box(embedding=nn.Embedding(180, 32), attention=attention, rnn=gru(32))
    decoder.output = nn.Sequential(nn.Linear(96, 48), nn.Tanh(), nn.Dropout(), nn.Linear(48, 180))
    new = Box(model=Box(encoder=encoder, decoder=decoder))
    moves = {
        "src_emb": "encoder.embedding",
        "trg_emb": "decoder.embedding",
        "enc_gru": "encoder.rnn",
        "dec_gru": "decoder.rnn",
        "W_q": "decoder.attention.query_layer",
        "W_k": "decoder.attention.key_layer",
        "v": "decoder.attention.energy_layer",
        "fc1": "decoder.output.0",
        "fc2": "decoder.output.3",
    }
    rules = [(rf"^{before}\.", f"model.{after}.") for before, after in moves.items()]
    filled(new, renamed(randomised(old).state_dict(), *rules))

    def run(source, target, read, write, query, key, energy, output):
        memory, hidden = read(source(TOKENS))
        x, _ = write(target(TOKENS.flip(1)), hidden)
        scores = energy((query(x)[:, :, None] + key(memory)[:, None]).tanh())[..., 0]
        return output(torch.cat([x, scores.softmax(-1) @ memory], -1))

    before = [*[getattr(old, name) for name in moves][:7], lambda x: old.fc2(old.fc1(x).tanh())]
    after = [encoder.embedding, decoder.embedding, encoder.rnn, decoder.rnn, attention.query_layer]
    after += [attention.key_layer, attention.energy_layer, decoder.output]
    return Pair(old, new, lambda: run(*before), lambda: run(*after))
