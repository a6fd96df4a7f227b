"""The third held-out set: pairs that cross frameworks, written without sight of tensorkeep."""

import importlib

import flax.linen as linen
import jax
import keras
import numpy as np
import timm
import torch
import torchvision
import transformers as hf
from keras import layers
from keras.src.applications.densenet import DenseNet
from keras.src.applications.efficientnet_v2 import EfficientNetV2
from keras.src.backend.common import masking
from keras_filling import CLASSES, array, assign, channels_first, images, to_keras, to_torch
from pairs import Pair, pair, randomised
from torch import nn
from torch_filling import config_json

# keras-hub 0.32 imports these two from a place where Keras 3.16 no longer has them.
keras.src.backend.get_keras_mask = masking.get_keras_mask
keras.src.backend.set_keras_mask = masking.set_keras_mask
hub = importlib.import_module("keras_hub").models

WORDS, LAYERS, HEADS, WIDTH, INNER, LENGTH, PLACES = 211, 3, 4, 64, 256, 12, 40
SIZES = {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "hidden_size": WIDTH}
SIZES |= {"vocab_size": WORDS, "intermediate_size": INNER}
GATED = SIZES | {"intermediate_size": 176, "num_key_value_heads": 2, "rms_norm_eps": 1e-6}
GATED |= {"rope_theta": 10000.0}
HEAD = {"weights": None, "classes": CLASSES, "classifier_activation": None}
IDS = np.random.default_rng(1).integers(3, WORDS, (2, LENGTH))
TOKENS = {"token_ids": IDS, "padding_mask": np.ones_like(IDS)}
QKV = "query", "key", "value"
WEIGHTED = nn.Conv2d, nn.BatchNorm2d, nn.Linear


def of_kind(parts, *kinds):
    return [part for part in parts if isinstance(part, kinds)]


def calibrated(model, x):
    """Randomise a model, and fit its norms to a batch so that all layers reach the output."""
    randomised(model)
    if isinstance(model, keras.Model):
        for layer in of_kind(model.layers, layers.BatchNormalization):
            layer.momentum = 0.0
        model(x, training=True)
        return model
    for norm in of_kind(model.modules(), nn.BatchNorm2d):
        norm.momentum = 1.0
    model.train()(channels_first(x))
    return model.eval()


def bert_blocks(backbone, encoder):
    """Yield each Keras layer of the blocks with its torch module."""
    for layer, block in zip(backbone.transformer_layers, encoder.layer, strict=True):
        for name in QKV:
            dense = getattr(layer._self_attention_layer, f"_{name}_dense")
            yield dense, getattr(block.attention.self, name)
        yield layer._self_attention_layer._output_dense, block.attention.output.dense
        yield layer._self_attention_layer_norm, block.attention.output.LayerNorm
        yield layer._feedforward_intermediate_dense, block.intermediate.dense
        yield layer._feedforward_output_dense, block.output.dense
        yield layer._feedforward_layer_norm, block.output.LayerNorm


def llama_blocks(backbone, model, experts=False):
    """Yield each Keras layer of the blocks, and the last norm, with its torch module."""
    yield backbone.layer_norm, model.norm
    for layer, block in zip(backbone.transformer_layers, model.layers, strict=True):
        yield layer._self_attention_layernorm, block.input_layernorm
        yield layer._feedforward_layernorm, block.post_attention_layernorm
        for name in (*QKV, "output"):
            dense = getattr(layer._self_attention_layer, f"{'' if experts else '_'}{name}_dense")
            yield dense, getattr(block.self_attn, f"{name[0]}_proj")
        if not experts:
            yield layer._feedforward_gate_dense, block.mlp.gate_proj
            yield layer._feedforward_intermediate_dense, block.mlp.up_proj
            yield layer._feedforward_output_dense, block.mlp.down_proj


def hub_logits(backbone):
    return lambda: backbone.token_embedding(backbone(TOKENS), reverse=True)


def first_output(model):
    return lambda: model(torch.tensor(IDS))[0]


@pair
def hf_roberta_to_keras_hub():
    """Keras has no head, no token types, and not the first two rows of the positions."""
    config = hf.RobertaConfig(**SIZES, max_position_embeddings=PLACES + 2, type_vocab_size=1)
    config.layer_norm_eps = 1e-5
    old = randomised(hf.RobertaForMaskedLM(config))
    tables = old.roberta.embeddings
    tables.token_type_embeddings.weight.data.zero_()  # As the conversion from fairseq leaves it.
    new = hub.RobertaBackbone(WORDS, LAYERS, HEADS, WIDTH, INNER, max_sequence_length=PLACES)
    to_keras(new.token_embedding, tables.word_embeddings)
    new.embeddings.position_embedding.set_weights([array(tables.position_embeddings.weight)[2:]])
    to_keras(new.embeddings_layer_norm, tables.LayerNorm)
    for layer, module in bert_blocks(new, old.roberta.encoder):
        to_keras(layer, module)
    runs = first_output(old.roberta), lambda: new(TOKENS)
    return Pair(old, new, *runs, beside_old=config_json(old))


@pair
def keras_hub_bert_classifier_to_hf():
    """A fine-tuned task model, whose backbone is nested, keeps its pooler and its head."""
    body = hub.BertBackbone(WORDS, LAYERS, HEADS, WIDTH, INNER, max_sequence_length=PLACES)
    old = randomised(hub.BertTextClassifier(body, 3, preprocessor=None))
    config = hf.BertConfig(**SIZES, max_position_embeddings=PLACES, num_labels=3)
    config.hidden_act = "gelu_pytorch_tanh"  # Keras approximates it so.
    new = hf.BertForSequenceClassification(config).eval()
    tables, types = new.bert.embeddings, IDS % 2
    for layer, module in (
        (body.token_embedding, tables.word_embeddings),
        (body.position_embedding, tables.position_embeddings),
        (body.segment_embedding, tables.token_type_embeddings),
        (body.embeddings_layer_norm, tables.LayerNorm),
        (body.pooled_dense, new.bert.pooler.dense),
        (old.output_dense, new.classifier),
        *bert_blocks(body, new.bert.encoder),
    ):
        for tensor, value in zip(module.parameters(), layer.get_weights(), strict=True):
            if isinstance(module, nn.Linear):
                value = value.reshape(tensor.shape[::-1]).T
            assign(tensor, value)
    return Pair(
        old,
        new,
        lambda: old(TOKENS | {"segment_ids": types}),
        lambda: new(torch.tensor(IDS), token_type_ids=torch.tensor(types)).logits,
        beside_new=config_json(new),
    )


@pair
def hf_gpt_neox_to_keras_hub():
    """Both fuse the attention's inputs head by head, and Keras has no head of its own."""
    config = hf.GPTNeoXConfig(**SIZES, hidden_act="gelu_new")
    old = randomised(hf.GPTNeoXForCausalLM(config))
    new, body = hub.GPTNeoXBackbone(WORDS, LAYERS, HEADS, WIDTH, INNER), old.gpt_neox
    to_keras(new.token_embedding, body.embed_in)
    to_keras(new.layer_norm, body.final_layer_norm)
    for layer, block in zip(new.transformer_layers, body.layers, strict=True):
        to_keras(layer._self_attention_layer._qkv_dense, block.attention.query_key_value)
        to_keras(layer._self_attention_layer._output_dense, block.attention.dense)
        to_keras(layer._self_attention_layer_norm, block.input_layernorm)
        to_keras(layer._feedforward_layer_norm, block.post_attention_layernorm)
        to_keras(layer._feedforward_intermediate_dense, block.mlp.dense_h_to_4h)
        to_keras(layer._feedforward_output_dense, block.mlp.dense_4h_to_h)
    return Pair(old, new, first_output(body), lambda: new(TOKENS), beside_old=config_json(old))


@pair
def hf_mixtral_to_keras_hub():
    """Keras stacks the experts into three tensors of one layer."""
    old = randomised(hf.MixtralForCausalLM(hf.MixtralConfig(**GATED, num_local_experts=8)))
    new = hub.MixtralBackbone(WORDS, LAYERS, HEADS, WIDTH, 176, 2, 8)
    new.token_embedding.embeddings.assign(array(old.model.embed_tokens.weight))
    new.token_embedding.reverse_embeddings.assign(array(old.lm_head.weight).T)
    for layer, module in llama_blocks(new, old.model, experts=True):
        to_keras(layer, module)
    for layer, block in zip(new.transformer_layers, old.model.layers, strict=True):
        target, source = layer._sparse_moe_block, block.block_sparse_moe
        to_keras(target._sparse_feedforward_gate_dense, source.gate)
        for name, path in ("gate", "w1"), ("intermediate", "w3"), ("output", "w2"):
            stack = np.stack([array(getattr(each, path).weight).T for each in source.experts])
            getattr(target.expert_bank, f"_expert_feedforward_{name}_dense").assign(stack)
    return Pair(old, new, first_output(old), hub_logits(new), beside_old=config_json(old))


@pair
def hf_qwen2_to_keras_hub():
    """The attention's inputs have biases and fewer key heads, and the head is tied."""
    old = randomised(hf.Qwen2ForCausalLM(hf.Qwen2Config(**GATED, tie_word_embeddings=True)))
    new = hub.QwenBackbone(WORDS, LAYERS, HEADS, 2, WIDTH, 176)
    to_keras(new.token_embedding, old.model.embed_tokens)
    for layer, module in llama_blocks(new, old.model):
        to_keras(layer, module)
    return Pair(old, new, first_output(old), hub_logits(new), beside_old=config_json(old))


@pair
def keras_hub_llama3_causal_lm_to_hf():
    """A task model goes back to transformers, with its head stored inside the embedding."""
    body = hub.Llama3Backbone(WORDS, LAYERS, HEADS, WIDTH, 176, 2)
    old = randomised(hub.Llama3CausalLM(body, preprocessor=None))
    new = hf.LlamaForCausalLM(hf.LlamaConfig(**GATED)).eval()
    assign(new.model.embed_tokens.weight, body.token_embedding.embeddings.numpy())
    assign(new.lm_head.weight, body.token_embedding.reverse_embeddings.numpy().T)
    for layer, module in llama_blocks(body, new.model):
        to_torch(module, layer)
    return Pair(old, new, lambda: old(TOKENS), first_output(new), beside_new=config_json(new))


@pair
def timm_resnet18_to_keras_hub_with_new_head():
    """A pretrained body goes into a classifier for other classes."""
    x, widths = images(64, 4), [64, 80, 96, 128]  # keras-hub insists on the first.
    old = calibrated(timm.create_model("resnet18", channels=widths, num_classes=CLASSES), x)
    keras.backend.clear_session()
    body = hub.ResNetBackbone([64], [7], widths, [2] * 4, [1, 2, 2, 2], "basic_block")
    new = hub.ResNetImageClassifier(body, num_classes=5, preprocessor=None)
    units = [("conv1", old.conv1, old.bn1)]
    for stage in range(4):
        for number, block in enumerate(getattr(old, f"layer{stage + 1}")):
            name = f"stack{stage}_block{number}"
            units += [(f"{name}_1", block.conv1, block.bn1), (f"{name}_2", block.conv2, block.bn2)]
            if block.downsample:
                units.append((f"{name}_0", *block.downsample))
    for name, conv, norm in units:
        to_keras(body.get_layer(f"{name}_conv"), conv)
        to_keras(body.get_layer(f"{name}_bn"), norm)
    runs = lambda: old.forward_features(channels_first(x)).permute(0, 2, 3, 1), lambda: body(x)
    return Pair(old, new, *runs, fresh=(r"^(layers/dense|optimizer)/",))


@pair
def torchvision_densenet_to_keras():
    """Each norm comes before its convolution, and many convolutions have one shape."""
    x, blocks = images(64, 4), [2, 3, 4, 3]
    old = calibrated(torchvision.models.DenseNet(block_config=blocks, num_classes=CLASSES), x)
    keras.backend.clear_session()
    new = DenseNet(blocks, input_shape=x.shape[1:], **HEAD)
    modules = of_kind(old.modules(), *WEIGHTED)
    for layer, module in zip([each for each in new.layers if each.weights], modules, strict=True):
        to_keras(layer, module)
        if isinstance(module, nn.BatchNorm2d):
            layer.epsilon = module.eps
    return Pair(old, new, lambda: old(channels_first(x)), lambda: new(x))


@pair
def keras_efficientnet_v2_to_timm():
    """Early blocks are fused, and later ones are depthwise with squeeze and excitation."""
    x = images(96, 4)
    keras.backend.clear_session()
    options = {"name": "efficientnetv2-b0", "include_preprocessing": False}
    old = calibrated(EfficientNetV2(0.5, 0.6, 96, input_shape=x.shape[1:], **options, **HEAD), x)
    sizes = {"channel_multiplier": 0.5, "depth_multiplier": 0.6, "num_classes": CLASSES}
    new = timm.create_model("tf_efficientnetv2_b0", **sizes).eval()
    modules = of_kind(new.modules(), *WEIGHTED)
    for module, layer in zip(modules, [each for each in old.layers if each.weights], strict=True):
        to_torch(module, layer)
    return Pair(old, new, lambda: old(x), lambda: new(channels_first(x)))


@pair
def keras_mobilenet_v1_to_hf():
    """Transformers numbers depthwise and pointwise layers in one list, and its head is linear."""
    x = images(96, 4)
    keras.backend.clear_session()
    old = calibrated(keras.applications.MobileNet(x.shape[1:], alpha=0.25, **HEAD), x)
    config = hf.MobileNetV1Config(image_size=96, depth_multiplier=0.25, num_labels=CLASSES)
    new = hf.MobileNetV1ForImageClassification(config).eval()
    modules = of_kind(new.modules(), *WEIGHTED)
    for module, layer in zip(modules, [each for each in old.layers if each.weights], strict=True):
        to_torch(module, layer)
    runs = lambda: old(x), lambda: new(channels_first(x)).logits
    return Pair(old, new, *runs, beside_new=config_json(new))


def shaped_like(variables, model, x):
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    return jax.tree.map(lambda value, like: value.reshape(like.shape).copy(), variables, shapes)


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, mask):
        x += linen.MultiHeadDotProductAttention(HEADS)(linen.LayerNorm(1e-5)(x), mask=mask)
        hidden = linen.gelu(linen.Dense(INNER)(linen.LayerNorm(1e-5)(x)))
        return x + linen.Dense(WIDTH)(hidden)


class Gpt(linen.Module):
    @linen.compact
    def __call__(self, ids):
        embed = linen.Embed(WORDS, WIDTH)
        x = embed(ids) + linen.Embed(PLACES, WIDTH)(jax.numpy.arange(ids.shape[1]))
        for _ in range(LAYERS):
            x = Block()(x, linen.make_causal_mask(ids))
        return embed.attend(linen.LayerNorm(1e-5)(x))


@pair
def hf_gpt2_to_flax_linen():
    """Flax's own attention splits the fused projection, and no module has a name."""
    old = randomised(hf.GPT2LMHeadModel(hf.GPT2Config(WORDS, PLACES, WIDTH, LAYERS, HEADS)))
    body, model = old.transformer, Gpt()

    def params_of(module):
        weight, bias = map(array, module.parameters())
        return {"kernel" if weight.ndim > 1 else "scale": weight, "bias": bias}

    params = {
        f"Embed_{n}": {"embedding": array(t.weight)} for n, t in enumerate((body.wte, body.wpe))
    }
    params["LayerNorm_0"] = params_of(body.ln_f)
    for number, block in enumerate(body.h):
        attention, fused = {"out": params_of(block.attn.c_proj)}, params_of(block.attn.c_attn)
        for third, name in enumerate(QKV):
            attention[name] = {kind: np.split(v, 3, -1)[third] for kind, v in fused.items()}
        params[f"Block_{number}"] = {
            "LayerNorm_0": params_of(block.ln_1),
            "MultiHeadDotProductAttention_0": attention,
            "LayerNorm_1": params_of(block.ln_2),
            "Dense_0": params_of(block.mlp.c_fc),
            "Dense_1": params_of(block.mlp.c_proj),
        }
    new = shaped_like({"params": params}, model, IDS)
    runs = first_output(old), lambda: model.apply(new, IDS)
    return Pair(old, new, *runs, beside_old=config_json(old))


def flax_unit(x, width, size, stride, conv=None, norm=None):
    x = linen.Conv(width, (size, size), stride, size // 2, use_bias=False, name=conv)(x)
    return linen.BatchNorm(True, name=norm)(x)


class ResNetBlock(linen.Module):
    width: int
    stride: int

    @linen.compact
    def __call__(self, x):
        y = flax_unit(linen.relu(flax_unit(x, self.width, 3, self.stride)), self.width, 3, 1)
        if x.shape != y.shape:
            x = flax_unit(x, self.width, 1, self.stride, "conv_proj", "norm_proj")
        return linen.relu(x + y)


class ResNet34(linen.Module):
    """The model of Flax's ImageNet example, with its names and torch's padding."""

    @linen.compact
    def __call__(self, x):
        x = linen.relu(flax_unit(x, 8, 7, 2, "conv_init", "bn_init"))
        x = linen.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, depth in enumerate((3, 4, 6, 3)):
            for number in range(depth):
                x = ResNetBlock(8 << stage, 2 if stage and not number else 1)(x)
        return linen.Dense(CLASSES)(x.mean((1, 2)))


@pair
def hf_resnet34_to_flax_linen():
    """Sixteen blocks are numbered straight through, and the statistics are a tree of their own."""
    x, model = images(64, 4), ResNet34()
    config = hf.ResNetConfig(3, 8, [8, 16, 32, 64], [3, 4, 6, 3], "basic", num_labels=CLASSES)
    old = calibrated(hf.ResNetForImageClassification(config), x)
    head = old.classifier[1]
    params, stats = {"Dense_0": {"kernel": array(head.weight).T, "bias": array(head.bias)}}, {}

    def put(params, stats, unit, conv, norm):
        source = unit.normalization
        params[conv] = {"kernel": array(unit.convolution.weight).transpose(2, 3, 1, 0)}
        params[norm] = {"scale": array(source.weight), "bias": array(source.bias)}
        stats[norm] = {"mean": array(source.running_mean), "var": array(source.running_var)}

    put(params, stats, old.resnet.embedder.embedder, "conv_init", "bn_init")
    for number, block in enumerate(b for stage in old.resnet.encoder.stages for b in stage.layers):
        trees = [tree.setdefault(f"ResNetBlock_{number}", {}) for tree in (params, stats)]
        for step, unit in enumerate(block.layer):
            put(*trees, unit, f"Conv_{step}", f"BatchNorm_{step}")
        if not isinstance(block.shortcut, nn.Identity):
            put(*trees, block.shortcut, "conv_proj", "norm_proj")
    new = shaped_like({"params": params, "batch_stats": stats}, model, x)
    runs = lambda: old(channels_first(x)).logits, lambda: model.apply(new, x)
    return Pair(old, new, *runs, beside_old=config_json(old))


class DoubleConv(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        parts = []
        for count in inputs, width:
            parts += [nn.Conv2d(count, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
        self.double_conv = nn.Sequential(*parts)

    def forward(self, x):
        return self.double_conv(x)


class Up(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.ConvTranspose2d(2 * width, width, 2, 2)
        self.conv = DoubleConv(2 * width, width)

    def forward(self, x, skip):
        return self.conv(torch.cat([skip, self.up(x)], 1))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.inc = DoubleConv(3, 8)
        self.down1, self.down2, self.down3 = (DoubleConv(n, 2 * n) for n in (8, 16, 32))
        self.up1, self.up2, self.up3 = (Up(n) for n in (32, 16, 8))
        self.outc = nn.Conv2d(8, 4, 1)

    def forward(self, x):
        skips = [self.inc(x)]
        for down in self.down1, self.down2, self.down3:
            skips.append(down(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up in self.up1, self.up2, self.up3:
            x = up(x, skips.pop())
        return self.outc(x)


@pair
def keras_unet_to_torch():
    """A user's U-Net has default names, transposed convolutions, and shapes that recur."""
    x, skips = images(32, 4), []
    keras.backend.clear_session()

    def double(y, width):
        for _ in range(2):
            y = layers.Conv2D(width, 3, padding="same")(y)
            y = layers.ReLU()(layers.BatchNormalization()(y))
        return y

    y = inputs = keras.Input(x.shape[1:])
    for width in 8, 16, 32:
        skips.append(double(y, width))
        y = layers.MaxPooling2D()(skips[-1])
    y = double(y, 64)
    for width in 32, 16, 8:
        y = layers.Conv2DTranspose(width, 2, 2)(y)
        y = double(layers.Concatenate()([skips.pop(), y]), width)
    old, new = calibrated(keras.Model(inputs, layers.Conv2D(4, 1)(y)), x), UNet().eval()
    modules = of_kind(new.modules(), *WEIGHTED, nn.ConvTranspose2d)
    for module, layer in zip(modules, [each for each in old.layers if each.weights], strict=True):
        if isinstance(module, nn.ConvTranspose2d):
            assign(module.weight, layer.kernel.numpy().transpose(3, 2, 0, 1))
            assign(module.bias, layer.bias.numpy())
        else:
            to_torch(module, layer)
    return Pair(old, new, lambda: old(x), lambda: new(channels_first(x)).permute(0, 2, 3, 1))


class TorchTranslator(nn.Module):
    def __init__(self, target_words):
        super().__init__()
        self.src_tok_emb = nn.Embedding(WORDS, WIDTH)
        self.src_pos_emb = nn.Embedding(PLACES, WIDTH)
        self.tgt_tok_emb = nn.Embedding(target_words, WIDTH)
        self.tgt_pos_emb = nn.Embedding(PLACES, WIDTH)
        sizes = {"d_model": WIDTH, "nhead": HEADS, "dim_feedforward": INNER, "batch_first": True}
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(**sizes), 2)
        self.decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(**sizes), 2)
        self.generator = nn.Linear(WIDTH, target_words)

    def forward(self, source, target):
        places, mask = torch.arange(LENGTH), nn.Transformer.generate_square_subsequent_mask(LENGTH)
        memory = self.encoder(self.src_tok_emb(source) + self.src_pos_emb(places))
        x = self.tgt_tok_emb(target) + self.tgt_pos_emb(places)
        return self.generator(self.decoder(x, memory, mask))


class PositionalEmbedding(layers.Layer):
    def __init__(self, words):
        super().__init__()
        self.token_embeddings = layers.Embedding(words, WIDTH)
        self.position_embeddings = layers.Embedding(PLACES, WIDTH)

    def call(self, ids):
        return self.token_embeddings(ids) + self.position_embeddings(keras.ops.arange(LENGTH))


class TransformerEncoder(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attention = layers.MultiHeadAttention(HEADS, WIDTH // HEADS)
        self.dense_proj = keras.Sequential([layers.Dense(INNER, "relu"), layers.Dense(WIDTH)])
        self.layernorm_1 = layers.LayerNormalization(epsilon=1e-5)
        self.layernorm_2 = layers.LayerNormalization(epsilon=1e-5)

    def call(self, x):
        x = self.layernorm_1(x + self.attention(x, x))
        return self.layernorm_2(x + self.dense_proj(x))


class TransformerDecoder(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attention_1 = layers.MultiHeadAttention(HEADS, WIDTH // HEADS)
        self.attention_2 = layers.MultiHeadAttention(HEADS, WIDTH // HEADS)
        self.dense_proj = keras.Sequential([layers.Dense(INNER, "relu"), layers.Dense(WIDTH)])
        self.layernorm_1 = layers.LayerNormalization(epsilon=1e-5)
        self.layernorm_2 = layers.LayerNormalization(epsilon=1e-5)
        self.layernorm_3 = layers.LayerNormalization(epsilon=1e-5)

    def call(self, x, memory):
        x = self.layernorm_1(x + self.attention_1(x, x, use_causal_mask=True))
        x = self.layernorm_2(x + self.attention_2(x, memory))
        return self.layernorm_3(x + self.dense_proj(x))


@pair
def torch_translator_to_keras():
    """Torch's own transformer layers go into the classes of Keras's translation example."""
    words, x = 263, [IDS, IDS[::-1] + 7]
    old = randomised(TorchTranslator(words))
    keras.backend.clear_session()
    inputs = [keras.Input((LENGTH,), dtype="int32") for _ in range(2)]
    tables = PositionalEmbedding(WORDS), PositionalEmbedding(words)
    encoders = [TransformerEncoder() for _ in range(2)]
    decoders, head = [TransformerDecoder() for _ in range(2)], layers.Dense(words)
    memory, y = tables[0](inputs[0]), tables[1](inputs[1])
    for layer in encoders:
        memory = layer(memory)
    for layer in decoders:
        y = layer(y, memory)
    new = keras.Model(inputs, head(y))
    new(x)
    to_keras(head, old.generator)
    for table, side in zip(tables, ("src", "tgt"), strict=True):
        to_keras(table.token_embeddings, getattr(old, f"{side}_tok_emb"))
        to_keras(table.position_embeddings, getattr(old, f"{side}_pos_emb"))
    blocks = [*old.encoder.layers, *old.decoder.layers]
    for layer, block in zip(encoders + decoders, blocks, strict=True):
        if layer in encoders:
            attentions = [(layer.attention, block.self_attn)]
        else:
            attentions = [(layer.attention_1, block.self_attn)]
            attentions.append((layer.attention_2, block.multihead_attn))
        for target, source in attentions:
            to_keras(target.output_dense, source.out_proj)
            thirds = (np.split(array(t), 3) for t in (source.in_proj_weight, source.in_proj_bias))
            for name, weight, bias in zip(QKV, *thirds, strict=True):
                values = weight.T.reshape(WIDTH, HEADS, -1), bias.reshape(HEADS, -1)
                getattr(target, f"{name}_dense").set_weights(values)
        for number in range(1, len(attentions) + 2):
            to_keras(getattr(layer, f"layernorm_{number}"), getattr(block, f"norm{number}"))
        to_keras(layer.dense_proj.layers[0], block.linear1)
        to_keras(layer.dense_proj.layers[1], block.linear2)
    return Pair(old, new, lambda: old(*map(torch.tensor, x)), lambda: new(x))
