"""Hide a model's names and the order of its layers, and leave it the same weights.

Each function returns a holder of the weights and a function that takes the holder and runs the
model. The layers lie side by side under random names, in a random order. Only the tensors of a
framework's own layers keep their last names, such as `bias`, unless `flat` takes those too.
"""

import random
import string


def _names(seed):
    rng = random.Random(seed)
    return rng, lambda: "".join(rng.choices(string.ascii_lowercase, k=9))


def of_torch(model, run, seed=0, flat=False):
    from torch import nn

    (rng, name), holder, layers = _names(seed), nn.Module(), []
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        buffers = module.named_buffers(recurse=False)
        own |= {k: x for k, x in buffers if k not in module._non_persistent_buffers_set}
        if type(module).__module__.startswith("torch.nn.modules") and not flat:
            layers += [own] * bool(own)
        else:
            layers += [{name(): tensor} for tensor in own.values()]
    rng.shuffle(layers)
    for tensors in layers:
        holder.add_module(name(), layer := nn.Module())
        for key, tensor in tensors.items():
            is_parameter = isinstance(tensor, nn.Parameter)
            (layer.register_parameter if is_parameter else layer.register_buffer)(key, tensor)
    return holder, lambda holder, *example: run(*example)


def of_keras(model, run, seed=0, flat=False):
    import keras
    import tf_keras

    library = tf_keras if isinstance(model, tf_keras.Model) else keras
    (rng, name), layers = _names(seed), []
    for layer in model._flatten_layers():
        inner = {id(x) for each in layer._flatten_layers(False, False) for x in each.weights}
        own = [each for each in layer.weights if id(each) not in inner]
        if own and inner:
            layer = library.layers.Layer()
            for weight in own:
                setattr(layer, name(), weight)
        layers += [layer] * bool(own)
    rng.shuffle(layers)
    holder = type("Holder", (library.Model,), {"call": lambda self, x: x})()
    for layer in layers:
        setattr(holder, name(), layer)
        setattr(layer, "name" if library is keras else "_name", name())
        for weight in layer.weights if library is tf_keras else ():
            weight._handle_name = f"{layer.name}/{weight.name.rpartition('/')[2]}"
    holder.built = True
    return holder, lambda holder, *example: run(*example)


def of_flax(variables, run, seed=0, flat=False):
    """`run` reads `variables` itself, so each pass lends it the holder's arrays."""
    from flax.traverse_util import flatten_dict

    (rng, name), paths = _names(seed), list(flatten_dict(variables))
    rng.shuffle(paths)
    scopes, places, holder = {}, {}, {}
    for path in paths:
        is_stock = path[-1] in ("kernel", "bias", "scale", "mean", "var", "embedding") and not flat
        scope = scopes.setdefault(path[1:-1] if is_stock else path, name())
        places[path] = path[0], scope, path[-1] if is_stock else name()
        layer = holder.setdefault(path[0], {}).setdefault(scope, {})
        layer[places[path][2]] = flatten_dict(variables)[path]

    def lend(given):
        leaves = flatten_dict(given)
        for path, place in places.items():
            node = variables
            for step in path[:-1]:
                node = node[step]
            node[path[-1]] = leaves[place]

    def forward(given, *example):
        lend(given)
        try:
            return run(*example)
        finally:
            lend(holder)

    return holder, forward
