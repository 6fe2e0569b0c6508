"""The expressions as plain loops, for Numba. None checks its indices, and sums may reorder.

Ids that come sorted arrive as offsets, so that threads can take whole rows.
"""

import numba
import numpy as np
from numba import prange

from .expression_cases import PAGE


def spmm(row, col, w, x, y):
    out = np.empty(y, x.dtype)
    for n in prange(y[0]):
        out[n] = 0
        for e in range(row[n], row[n + 1]):
            weight, source = w[e], col[e]
            for k in range(y[1]):
                out[n, k] += weight * x[source, k]
    return out


def sddmm(a, b, i, j):
    out = np.empty(len(i), a.dtype)
    for e in prange(len(i)):
        total, first, second = np.float32(0), i[e], j[e]
        for k in range(a.shape[1]):
            total += a[first, k] * b[second, k]
        out[e] = total
    return out


def paged_scores(cache, table, q, s):
    out = np.empty(s, q.dtype)
    for b in prange(s[0]):
        for p in range(s[2]):
            token = cache[table[b, p // PAGE], p % PAGE]
            for h in range(s[1]):
                total = np.float32(0)
                for d in range(q.shape[2]):
                    total += q[b, h, d] * token[h, d]
                out[b, h, p] = total
    return out


def paged_values(cache, table, w):
    out = np.zeros((w.shape[0], w.shape[1], cache.shape[3]), w.dtype)
    for b in prange(w.shape[0]):
        for p in range(w.shape[2]):
            token = cache[table[b, p // PAGE], p % PAGE]
            for h in range(w.shape[1]):
                weight = w[b, h, p]
                for d in range(cache.shape[3]):
                    out[b, h, d] += weight * token[h, d]
    return out


def bilinear(img, u, v):
    out, one = np.empty((len(u), img.shape[2]), img.dtype), np.float32(1)
    for p in prange(len(u)):
        i, j = int(u[p]), int(v[p])
        a, b = u[p] - np.float32(i), v[p] - np.float32(j)
        for c in range(img.shape[2]):
            top = img[i, j, c] * (one - b) + img[i, j + 1, c] * b
            low = img[i + 1, j, c] * (one - b) + img[i + 1, j + 1, c] * b
            out[p, c] = top * (one - a) + low * a
    return out


def quantiser(table, codes):
    out = np.empty((len(table), len(codes)), table.dtype)
    for n in prange(len(codes)):
        for q in range(len(table)):
            total = np.float32(0)
            for m in range(codes.shape[1]):
                total += table[q, m, codes[n, m]]
            out[q, n] = total
    return out


def trees(x, node, feature, cut, left, right):
    out = np.empty_like(node)
    for n in prange(len(node)):
        for t in range(node.shape[1]):
            at = node[n, t]
            out[n, t] = left[t, at] if x[n, feature[t, at]] < cut[t, at] else right[t, at]
    return out


def finite_elements(K, c, x, y):
    blocks = numba.get_num_threads()
    totals = np.zeros((blocks, y[0]))
    for block in prange(blocks):
        for e in range(len(c) * block // blocks, len(c) * (block + 1) // blocks):
            for i in range(c.shape[1]):
                total = 0.0
                for j in range(c.shape[1]):
                    total += K[e, i, j] * x[c[e, j]]
                totals[block, c[e, i]] += total
    for n in prange(y[0]):
        for block in range(1, blocks):
            totals[0, n] += totals[block, n]
    return totals[0]


def histogram(a, b, low, scale, h):
    blocks = numba.get_num_threads()
    counts = np.zeros((blocks, h[0], h[1]), np.int64)
    for block in prange(blocks):
        for n in range(len(a) * block // blocks, len(a) * (block + 1) // blocks):
            counts[block, int((a[n] - low) * scale), int((b[n] - low) * scale)] += 1
    return counts.sum(0)


def distmult(entity, relation, head, tail, kind):
    out = np.empty(len(head), entity.dtype)
    for n in prange(len(head)):
        total, first, middle, last = np.float32(0), head[n], kind[n], tail[n]
        for k in range(entity.shape[1]):
            total += entity[first, k] * relation[middle, k] * entity[last, k]
        out[n] = total
    return out


def pair_force(p, i, j, f):
    out = np.zeros(f, p.dtype)
    for n in prange(f[0]):
        for e in range(i[n], i[n + 1]):
            r, other = np.float32(0.01), j[e]
            for c in range(f[1]):
                r += (p[n, c] - p[other, c]) ** 2
            strength = np.float32(1) / (r * np.sqrt(r))
            for c in range(f[1]):
                out[n, c] += (p[n, c] - p[other, c]) * strength
    return out


def experts(gate, slot, expert):
    out = np.empty((len(gate), expert.shape[1]), expert.dtype)
    for t in prange(len(gate)):
        out[t] = 0
        for j in range(gate.shape[1]):
            weight, source = gate[t, j], slot[t, j]
            for k in range(expert.shape[1]):
                out[t, k] += weight * expert[source, k]
    return out


def compiled(name: str, parallel: bool):
    loop = globals()[name.replace("-", "_")]
    return numba.njit(loop, parallel=parallel, fastmath=True, error_model="numpy")
