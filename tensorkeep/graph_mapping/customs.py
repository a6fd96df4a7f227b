"""Tables of the names that models commonly give their layers and tensors. Data only.

Nothing here names a model. A row records a custom that several code bases share, and applies only
where it explains the whole of a name. A *phrase* is a name's words and numbers in lower case, with
spaces between them, after `COMPOUNDS` and `SYNONYMS` and without `FILLERS`. So the phrase of
`self_attn_layer_norm` is "attention norm", and that of `feed_forward.w1` is "mlp w 1".
"""

# Words

#: Spellings in snake case, as regular expressions, each with the words that it stands for.
COMPOUNDS = {
    r"(layer|layr|rms|batch|group)_?norm(alization)?": r"norm",
    r"feed_?forward|dense_(relu|gated_act|act)_dense": "mlp",
    r"enc(oder)?_?dec(oder)?_att(n|ention)|(encoder|multihead|src|x)_?attn|crossattention": (
        "cross_attention"
    ),
    r"posembed|wpe": "position_embedding",
    r"wte": "token_embedding",
    r"encoderblock": "encoder_block",
    r"skipbn": "skip_norm",
    r"\Ato(?=_)": "",
}
#: The first word of each group stands for the others.
SYNONYMS = (
    "query q wq, key k wk, value v wv, output out o wo outputs, attention attn att mha sa, "
    "embedding embeddings embed emb embd embedder embeds, position pos positional positions, "
    "token tok tokens word, backward bw bwd reverse, forward fw fwd, encoder enc encoders, "
    "decoder dec decoders, projection proj, layer layers, block blocks, stage stages, "
    "conv convs convolution, input inputs, norm ln bn normalization, mlp ffn ffw ff, "
    "expert experts, pooler pooled, vision visual image, class cls, type segment, "
    "distill dist distillation, depthwise dw dwconv, downsample downsampling"
)
#: Words that the rows below need not mention.
FILLERS = "self layer dense linear lin projection einsum module"
#: The kind of a layer or a container, which says nothing of which one it is.
GENERIC = (
    "dense linear lin fc fully connected einsum general conv layer block norm batch model module "
    "net network sequential functional params state dict with weights operations cell rnn lstm "
    "gru basic multi self vars variable tower orig mod l"
)
#: Words whose meaning depends on what the other layers are called.
VAGUE = "hidden projection head mid middle inner features body"
#: Words that turn a name into that of another layer: `post_attention` is not `attention`.
QUALIFIERS = (
    "pre post before after cross mlp attention input output final first last inner gate up down "
    "query key value shortcut downsample backward aux auxiliary target ema shared relative"
)
#: The names that frameworks give to layers that were not named.
AUTOMATIC = (
    r"(dense|einsum_dense|fully_connected|linear|(depthwise_|separable_)?conv(olution)?(\dd)?"
    r"(_?transpose)?|(batch|layer|group|rms|instance)_?norm(alization)?|embed(ding)?|p_re_lu"
    r"|(basic_|simple_|optimized|conv_)?(lstm|gru|rnn)(\dd)?(_?cell)?|bidirectional"
    r"|time_distributed|multi_?head_?(dot_?product_?)?attention|sequential|functional|variable"
    r"|normalization|layer_with_weights|_operations|_layers)([_-]\d+)?"
)

#: What shows in a name that a matrix with no role is a dense layer's kernel.
DENSE = r"dense|linear|proj|ffw|ffn|mlp|gating|query|key|value|logits|classifier|(\b|_)(fc|head)"
#: Words for the parts of a model that have no transposed convolutions.
SHRINKING = "encoder extractor downsample stem"

# The tensors of a layer

#: The first word of each group is what the tensor is for.
TENSORS = (
    "kernel weight weights w matrix filter filters, bias biases b, gamma scale g, "
    "beta offset shift, mean moving_mean running_mean pop_mean, "
    "variance moving_variance running_var var running_variance pop_var moving_var, "
    "table embeddings embedding, recurrent_kernel, "
    "depthwise_kernel depthwise_weights depthwise_filter, "
    "pointwise_kernel pointwise_weights pointwise_filter, "
    "in_proj_weight, in_proj_bias, q_proj_weight, k_proj_weight, v_proj_weight"
)
#: The key endings of the tensors from which a weight is computed, each with the factor that it is.
FACTORS = {
    "weight_g": "g",
    "weight_v": "v",
    "weight_u": "u",
    "weight_orig": "original",
    "weight_mask": "mask",
    "parametrizations.weight.original0": "g",
    "parametrizations.weight.original1": "v",
    "parametrizations.weight.original": "original",
    "parametrizations.weight.0._u": "u",
    "parametrizations.weight.0._v": "v",
}
#: Scopes inside a layer that change what it computes, and the scope that then holds the layer.
ADAPTERS = r"(?i)lora|ia3|adapter|parametrizations|quant"
WRAPPED = "base_layer"
#: Indices, masks and tables that a model computes from its settings when it is built.
BUFFERS = (
    r"(?:position|token_type)_ids|relative_position_index|relative_coords_table"
    r"|attention_bias_idxs|(?:attn|attention|causal|future)_mask|masked_bias|tril|inv_freq"
    r"|rope\.freqs|freqs_c(?:is|os)|freqs_sin|(?:cos|sin)_cached|_float_tensor"
)
#: These are masks too, if their last two sides are equal and any others are 1.
SQUARE_BUFFERS = r"\w*(?:attn|attention)[/.](?:bias|mask)"

# What a layer is for

#: By how the phrase of a layer's path ends: for a lone matrix, a matrix outside every numbered
#: block, a convolution or batch norm inside one, and any norm.
TABLES = {
    "position table": r"(?<!relative )position( embedding| table| encoding)+|embedding position",
    "type table": r"type embedding|embedding type",
    "token table": r"(token|vocab) embedding|embedding (token|in)|shared",
}
HEADS = {
    "head": r"head( fc| classifier)?|classifier|logits|predictions( decoder)?|score|unembed"
    r"|unembedding|output",
    "next-sentence head": r"seq relationship|next sentence|nsp",
    "span head": r"qa output",
}
BRANCHES = {
    "shortcut": r"(shortcut|downsample|skip|branch 1)( conv| norm| connection| \d)*",
}
NORMS = {"query norm": r"query norm|norm query", "key norm": r"key norm|norm key"}
#: A shortcut by how its path ends, where fillers would hide it, and the words of all shortcuts.
PROJECTION_SHORTCUT = r"[0-9]\.((conv|norm|bn)_proj|proj\.[01])\Z"
SHORTCUT_WORDS = "shortcut downsample skip branch projection"

#: The phrases of the layers that make a feed-forward block, without "mlp": the one whose output is
#: activated (the gate, if there is one), the one that widens, and the one that narrows again.
FEED_FORWARD = (
    ("gate", "up|intermediate", "down|output"),
    ("w 1", "w 3", "w 2"),
    ("w 1", "w 2", "w 3"),
    ("w 1", "value 1", "w 2"),
    ("w 2", "w 1", "c"),
    ("w gate", "w up", "w down"),
    ("wi 0", "wi 1", "output"),
    ("fc 1", "fc 2", ""),
    ("c fc 1", "c fc 2", "c"),
    ("fc 1 g", "fc 1 x", "fc 2"),
    ("gating", "gating 2", ""),
    ("input projector", "gate projector", "output projector"),
    (None, "up|gate up|intermediate", "down|output"),
    (None, "fc 1", "fc 2"),
    (None, "input", "output"),
    (None, "fc in", "fc output"),
    (None, "c fc", "c"),
    (None, "wi", "output"),
    (None, "w 1", "w 2"),
    (None, "h to 4 h", "4 h to h"),
)

# A layer's position in the forward pass, as a number that grows from input to output

#: A stack of numbered blocks, among the layers beside it.
STACK = 25
#: Norms, by their whole phrase within the block or model, without "norm".
NORM_PLACES = {
    r"(token )?embedding": 5,
    r"input|pre|before|(pre|before) attention|attention (pre|input)": 10,
    r"attention": 15,
    r"(post|after) attention|attention (post|output)": 20,
    r"(pre|before) cross attention": 30,
    r"cross( attention)?": 32,
    r"(post|after) cross attention|cross attention output": 35,
    r"after|(pre|before) mlp|mlp (pre|input)": 50,
    r"mlp": 55,
    r"post|(post|after) mlp|mlp (post|output)|(sequence )?output|final|full|f|last": 60,
}
#: A norm that is called just that: inside a block, and beside a stack.
BARE_NORM_PLACES = (17, 60)
#: Other layers and scopes, by how their phrase begins.
PLACES = {
    r"(conv )?stem|(token |position |patch )?embedding(?! output)|first": 5,
    r"attention": 15,
    r"encoder|downs|down block": 22,
    r"bottleneck|mid block|middle block": 25,
    r"decoder|ups|up block": 28,
    r"cross": 32,
    r"mlp|intermediate": 52,
    r"output": 58,
    r"pooler|pre logits": 80,
    r"(conv |lm )?head|classifier|logits|predictions|top": 90,
}
#: Layers that come first if they stand beside a stack.
STEM = r"(conv|norm) [01]"

# Fused layers and heads

#: The layers that one kernel holds side by side, by its whole name. A name that lists them, such as
#: `gate_up_proj` or `key_value`, needs no row.
FUSED = {
    r"(to_|w|linear_)?qkv(_proj|_dense|_layer)?|c_attn|in_proj|w_pack|att_proj|attn": (
        "query",
        "key",
        "value",
    ),
    r"(to_|w)?kv(_proj|_dense)?": ("key", "value"),
    r"(to_|w)?qk(_proj|_dense)?": ("query", "key"),
    r"w13|w12|input_linear|weights_in|linear_fc1": ("gate", "up"),
}
#: Fused projections whose rows are interleaved by head or group, by a part of their key.
#: The others hold all the queries, then the keys, then the values.
BY_HEAD = r"query_key_value|linear_qkv|attn[./]attn[./]"
#: Those that are interleaved by head in some code bases and not in others.
MAYBE_BY_HEAD = r"attention[./]wqkv"
#: Models in which any fused projection may be stored in shards, each with its own order.
SHARDED = r"mlp[./]fc_in[./]"
#: Models that rotate neighbouring rows of each head, and those that rotate its two halves.
ROTARY_PAIRS = r"[./](wq|wqkv|sa_norm|mlp[./]fc_in)[./]"
ROTARY_HALVES = r"self_attn[./](q|qkv)_proj|query_key_value|attn[./](attn|qkv)[./]|_query_dense"

#: The configuration files beside a checkpoint, and their entries.
SETTINGS_FILES = ("config.json", "params.json")
HEAD_COUNT = ("num_attention_heads", "n_heads", "n_head", "num_heads", "num_query_heads")
HEAD_SIZE = ("head_dim", "head_size")
WIDTH = ("hidden_size", "dim", "n_embd", "d_model", "hidden_dim", "embed_dim")
MODEL_TYPE = "model_type"
TIED = "tie_word_embeddings"
#: Entries that go with a layout other than the usual one, unless they are null, false or 1.
UNUSUAL_ROTARY = ("partial_rotary_factor", "rotary_pct", "rotary_percentage", "rotary_dim")
#: Code that has this entry fuses by group, so head by head where the entry is false.
MULTI_QUERY = "multi_query"
UNUSUAL_FUSION = ("multi_query_attention",)
