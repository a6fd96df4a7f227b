import pickle

import pytest

import tensorkeep as tk
from tensorkeep.graph_mapping import Attribute, KeyMapping, Node, ObjectGraph
from tensorkeep.graph_mapping.names import keys_by_name, name_based_keys
from tests.support import AT, case


def graph_of(**names):
    leaves = [Node(attributes=(Attribute("VARIABLE_VALUE", n, p + AT),)) for p, n in names.items()]
    root = Node({path: number + 1 for number, path in enumerate(names)})
    return ObjectGraph((root, *leaves)), [path + AT for path in names]


def test_the_graph_keeps_ties_and_slots():
    tied = tk.open(case("tf2-tied-cycle-unnamed").path).graph.nodes
    model = tied[tied[0].children["model"]]
    encoder, decoder = (tied[model.children[name]] for name in ("encoder", "decoder"))
    assert tied[encoder.children["inner"]].children["table"] == decoder.children["table"]
    nodes = tk.open(case("pair-mlp-objects").path).graph.nodes
    slot = nodes[nodes[0].children["optimizer"]].slots[0]
    names = [nodes[n].attributes[0].full_name for n in (slot.variable, slot.node)]
    assert (slot.name, names) == ("m", ["hidden1/kernel", "hidden1/kernel/Adam"])


def test_a_mapping_remembers_ambiguity_through_copies():
    mapping = KeyMapping.of(graph_of(a="w", b="w", c="v")[0])
    for each in (mapping, mapping.copy(), pickle.loads(pickle.dumps(mapping))):
        assert each == {"w": f"b{AT}", "v": f"c{AT}"}
        assert each.ambiguous == {"w": [f"a{AT}", f"b{AT}"]}


def test_a_name_that_is_another_tensors_path_is_ambiguous():
    graph, keys = graph_of(a="", b="a")
    assert set(keys_by_name(graph, keys)["a"]) == set(keys)
    with pytest.raises(tk.AmbiguousError):
        name_based_keys(
            dict(zip(keys, ["", "a"], strict=True)), paths_if_ambiguous=False, where="x"
        )


def test_swapped_names_follow_the_graph_and_not_the_keys():
    graph, keys = graph_of(a="b", b="a")
    assert keys_by_name(graph, keys)["a"] == [f"b{AT}"]
