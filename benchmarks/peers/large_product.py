"""Multiply two large matrices with NumPy's BLAS, and write a line after each product.

The arguments are a JSON object with their `size`, and the file to write.
"""

import json
import sys

import numpy as np

size = json.loads(sys.argv[1])["size"]
left, right, out = np.random.default_rng(0).random((3, size, size), np.float32)
with open(sys.argv[2], "w") as metrics:
    while True:
        np.matmul(left, right, out=out)
        print("{}", file=metrics, flush=True)
