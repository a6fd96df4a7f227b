"""Restore two named variables onto two CPU devices, from any checkpoint of the example model.

python examples/restore.py examples/mlp
"""

import sys

import numpy as np

import tensorkeep as tk

path = sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__)

with tk.Session(config=tk.SessionConfig(device_count={"CPU": 2})) as sess:
    kernel = tk.Variable(np.zeros((6, 3), np.float32), name="logits/kernel", device="/cpu:0")
    bias = tk.Variable(np.zeros(3, np.float32), name="logits/bias", device="/cpu:1")
    tk.Saver().restore(sess, path)
    for variable in (kernel, bias):
        print(f"{variable.name} on {variable.device}:\n{sess.run(variable)}")
