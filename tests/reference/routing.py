"""Routers."""

import numpy as np


def topk_softmax(logits, k, renormalize=True):
    weights, ids = np.zeros((len(logits), k)), np.zeros((len(logits), k), np.int64)
    for token, row in enumerate(logits):
        ids[token] = sorted(range(len(row)), key=lambda e, row=row: (-row[e], e))[:k]
        shares = np.exp(row - row.max())
        weights[token] = shares[ids[token]] / (shares[ids[token]] if renormalize else shares).sum()
    return weights, ids
