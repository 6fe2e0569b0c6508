"""Twelve loops with an index in them: each one's text, its operands and its form in PyTorch.

`draw` makes the operands, as NumPy arrays or tensors on any device, at a `scale` of the usual size.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

PAGE = 16  # tokens in a block of a paged cache


class Case(NamedTuple):
    text: str
    operands: Callable[[np.random.Generator, Callable[[int], int]], dict[str, Any]]
    in_pytorch: Callable[..., torch.Tensor]
    grouped: tuple[str, ...] = ()  # the ids that come sorted, as the rows of CSR do

    def draw(self, scale: float) -> dict[str, Any]:
        return self.operands(np.random.default_rng(0), lambda n: max(int(n * scale), 4))


def _real(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.random(shape, np.float32)


def _spmm(rng, size):
    nodes, edges = size(50_000), size(500_000)
    row, col = np.sort(rng.integers(0, nodes, edges)), rng.integers(0, nodes, edges)
    return {
        "row": row,
        "col": col,
        "w": _real(rng, edges),
        "x": _real(rng, nodes, 64),
        "y": (nodes, 64),
    }


def _sddmm(rng, size):
    nodes, edges = size(50_000), size(500_000)
    i, j = rng.integers(0, nodes, (2, edges))
    return {"a": _real(rng, nodes, 64), "b": _real(rng, nodes, 64), "i": i, "j": j}


def _paged(rng, size, **others):
    batch, tokens = size(16), 1024
    table = rng.permutation(batch * tokens // PAGE).reshape(batch, -1).astype(np.int32)
    return {"cache": _real(rng, table.size, PAGE, 8, 64), "table": table} | {
        name: make(batch, tokens) for name, make in others.items()
    }


def _scores(rng, size):
    return _paged(rng, size, q=lambda b, _: _real(rng, b, 8, 64), s=lambda b, n: (b, 8, n))


def _values(rng, size):
    return _paged(rng, size, w=lambda b, n: _real(rng, b, 8, n))


def _bilinear(rng, size):
    u, v = _real(rng, 2, size(200_000)) * 254
    return {"img": _real(rng, 256, 256, 32), "u": u, "v": v}


def _bilinear_in_pytorch(img, u, v):
    i, j = u.long(), v.long()
    a, b = (u - i)[:, None], (v - j)[:, None]
    top, bottom = (img[k, j] * (1 - b) + img[k, j + 1] * b for k in (i, i + 1))
    return top * (1 - a) + bottom * a


def _quantiser(rng, size):
    codes = rng.integers(0, 256, (size(200_000), 16), np.uint8)
    return {"table": _real(rng, 4, 16, 256), "codes": codes}


def _quantiser_in_pytorch(table, codes):
    parts = torch.arange(table.shape[1], device=table.device)
    return table[:, parts, codes.long()].sum(-1)


def _trees(rng, size):
    samples, trees, nodes = size(20_000), 100, 255
    left, right = rng.integers(0, nodes, (2, trees, nodes), np.int32)
    return {
        "x": _real(rng, samples, 32),
        "node": rng.integers(0, nodes, (samples, trees), np.int32),
        "feature": rng.integers(0, 32, (trees, nodes), np.int32),
        "cut": _real(rng, trees, nodes),
        "left": left,
        "right": right,
    }


def _trees_in_pytorch(x, node, feature, cut, left, right):
    at = torch.arange(node.shape[1], device=x.device), node.long()
    return torch.where(x.gather(1, feature[at].long()) < cut[at], left[at], right[at])


def _elements(rng, size):
    side = int(size(250_000) ** 0.5)
    corners = (np.arange(side)[:, None] * (side + 1) + np.arange(side)).reshape(-1, 1)
    cells, nodes = corners + np.array([0, 1, side + 1, side + 2]), (side + 1) ** 2
    return {"K": rng.random((len(cells), 4, 4)), "c": cells, "x": rng.random(nodes), "y": (nodes,)}


def _elements_in_pytorch(K, c, x, y):
    return x.new_zeros(y).index_add_(0, c.reshape(-1), (K * x[c][:, None]).sum(-1).reshape(-1))


def _histogram(rng, size):
    a, b = rng.random((2, size(4_000_000))) * 2 - 1
    return {"a": a, "b": b, "low": -1.0, "scale": 32.0, "h": (64, 64)}


def _histogram_in_pytorch(a, b, low, scale, h):
    bins = ((a - low) * scale).long() * h[1] + ((b - low) * scale).long()
    return bins.new_zeros(h[0] * h[1]).index_add_(0, bins, torch.ones_like(bins)).reshape(h)


def _triples(rng, size):
    entities, count = size(100_000), size(300_000)
    head, tail = rng.integers(0, entities, (2, count))
    tables = {"entity": _real(rng, entities, 128), "relation": _real(rng, 200, 128)}
    return tables | {"head": head, "tail": tail, "kind": rng.integers(0, 200, count)}


def _pairs(rng, size):
    particles = size(50_000)
    i = np.repeat(np.arange(particles), 20)
    j = (i + rng.integers(1, min(particles, 2000), len(i))) % particles
    return {"p": _real(rng, particles, 3), "i": i, "j": j, "f": (particles, 3)}


def _pairs_in_pytorch(p, i, j, f):
    d = p[i] - p[j]
    r = (d * d).sum(1, keepdim=True) + 0.01
    return p.new_zeros(f).index_add_(0, i, d / (r * r.sqrt()))


def _experts(rng, size):
    tokens = size(8192)
    slot = rng.permutation(2 * tokens).reshape(tokens, 2)
    return {"gate": _real(rng, tokens, 2), "slot": slot, "expert": _real(rng, 2 * tokens, 512)}


def _pages(cache, table):
    return cache[table.long()].flatten(1, 2)


CASES = {
    "spmm": Case(
        "y[row[e], k] += w[e] * x[col[e], k]",
        _spmm,
        lambda row, col, w, x, y: x.new_zeros(y).index_add_(0, row, w[:, None] * x[col]),
        grouped=("row",),
    ),
    "sddmm": Case(
        "s[e] += a[i[e], k] * b[j[e], k]", _sddmm, lambda a, b, i, j: (a[i] * b[j]).sum(1)
    ),
    "paged-scores": Case(
        "s[b, h, p] += q[b, h, d] * cache[table[b, p // 16], p % 16, h, d]",
        _scores,
        lambda q, cache, table, s: (q[:, None] * _pages(cache, table)).sum(-1).transpose(1, 2),
    ),
    "paged-values": Case(
        "o[b, h, d] += w[b, h, p] * cache[table[b, p // 16], p % 16, h, d]",
        _values,
        lambda w, cache, table: (w.transpose(1, 2)[..., None] * _pages(cache, table)).sum(1),
    ),
    "bilinear": Case(
        """
        i[p] = int(u[p]); a[p] = u[p] - int(u[p])
        j[p] = int(v[p]); b[p] = v[p] - int(v[p])
        top[p, c] = img[i[p], j[p], c] * (1 - b[p]) + img[i[p], j[p] + 1, c] * b[p]
        low[p, c] = img[i[p] + 1, j[p], c] * (1 - b[p]) + img[i[p] + 1, j[p] + 1, c] * b[p]
        y[p, c] = top[p, c] * (1 - a[p]) + low[p, c] * a[p]
        """,
        _bilinear,
        _bilinear_in_pytorch,
    ),
    "quantiser": Case("d[q, n] += table[q, m, codes[n, m]]", _quantiser, _quantiser_in_pytorch),
    "trees": Case(
        """
        goes_left[n, t] = x[n, feature[t, node[n, t]]] < cut[t, node[n, t]]
        after[n, t] = left[t, node[n, t]] if goes_left[n, t] else right[t, node[n, t]]
        """,
        _trees,
        _trees_in_pytorch,
    ),
    "finite-elements": Case(
        "y[c[e, i]] += K[e, i, j] * x[c[e, j]]", _elements, _elements_in_pytorch
    ),
    "histogram": Case(
        "h[int((a[n] - low) * scale), int((b[n] - low) * scale)] += 1",
        _histogram,
        _histogram_in_pytorch,
    ),
    "distmult": Case(
        "s[n] += entity[head[n], k] * relation[kind[n], k] * entity[tail[n], k]",
        _triples,
        lambda entity, relation, head, tail, kind: (
            entity[head] * relation[kind] * entity[tail]
        ).sum(1),
    ),
    "pair-force": Case(
        """
        d[e, c] = p[i[e], c] - p[j[e], c]
        r[e] += d[e, c] ** 2
        strength[e] = 1 / ((r[e] + 0.01) * sqrt(r[e] + 0.01))
        f[i[e], c] += d[e, c] * strength[e]
        """,
        _pairs,
        _pairs_in_pytorch,
        grouped=("i",),
    ),
    "experts": Case(
        "y[t, k] += gate[t, j] * expert[slot[t, j], k]",
        _experts,
        lambda gate, slot, expert: (gate[..., None] * expert[slot]).sum(1),
    ),
}
