"""Tell exactly which leaves of a loaded tree were changed by damage."""

import numpy as np


def leaves(node, path=()):
    """Return the type and the value of each leaf, by key. An array's type has dtype and shape."""
    if isinstance(node, dict | list | tuple) and node:
        children = node.items() if isinstance(node, dict) else enumerate(node)
        found = (leaves(child, (*path, str(name))) for name, child in children)
        return {key: leaf for each in found for key, leaf in each.items()}
    if isinstance(node, np.ndarray):
        value = node.tolist() if node.dtype.kind in "OT" else node.tobytes()
        return {"/".join(path): ((str(node.dtype), node.shape), value)}
    return {"/".join(path): (type(node), repr(node))}


def changes(tree, original):
    """Return "key", "type" or "value" for each leaf that differs, by key."""
    now, before = leaves(tree), leaves(original)
    found = dict.fromkeys(now.keys() ^ before.keys(), "key")
    for key in now.keys() & before.keys():
        if now[key] != before[key]:
            found[key] = "value" if now[key][0] == before[key][0] else "type"
    return found
