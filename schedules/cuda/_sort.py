"""A stable radix sort on the GPU: one launch to count every digit, and one for each digit.

An item is an int64 with a key in its high bits and a point's number in the low. A pass moves tiles
of items. A tile places its items by the counts that earlier tiles publish (a decoupled look-back).
The steps that use shared memory are CUDA C, since TVM would add barriers of its own to TIR.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from topi.tir import FALSE, TRUE, Buffer, Code, Expr, Failure, guarded, i64, throw

from ..analysis import Axes, Values, size
from . import _runtime
from ._device import RESIDENT_THREADS, Device, Variant, ceiling, each_item, launch

_THREADS = 256  # one for each value of a digit
_DIGIT_BITS, _MOST_PASSES = 8, 8
# The state's words: whether any key descends, each pass's next tile, each pass's counts of its
# digits, and then those that each tile has published.
_DESCENDS, _TICKETS, _COUNTS = 0, 1, 16
_PUBLISHED = _COUNTS + _MOST_PASSES * _THREADS
_BEGIN, _ADD, _END = range(3)
_COUNT_DIGITS = f"""
__device__ __forceinline__ void takeput_count_digits(
    int phase, int64_t* state, int passes, int bits, int64_t key) {{
  __shared__ int counts[{_MOST_PASSES * _THREADS}];
  if (phase == {_END}) __syncthreads();
  for (int pass = 0; pass < passes; ++pass) {{
    int own = pass * {_THREADS} + threadIdx.x;
    if (phase == {_BEGIN}) counts[own] = 0;
    if (phase == {_ADD})
      atomicAdd(counts + pass * {_THREADS} + (key >> pass * bits & (1 << bits) - 1), 1);
    if (phase == {_END} && counts[own])
      atomicAdd((unsigned long long*)state + {_COUNTS} + own, (unsigned long long)counts[own]);
  }}
  if (phase == {_BEGIN}) __syncthreads();
}}
"""
_PASS = f"""
__device__ __forceinline__ void takeput_sort_pass_EACH(
    int64_t* items, int64_t count, int64_t* state, int pass, int shift, int bits) {{
  const int WARPS = {_THREADS} / 32, TILE = {_THREADS} * EACH;
  __shared__ int64_t staged[{_THREADS} * EACH];
  __shared__ int64_t destinations[{_THREADS}];
  __shared__ int64_t sums[{_THREADS} / 32 + 1];
  __shared__ int counts[{_THREADS} / 32 * {_THREADS}];
  if (!state[{_DESCENDS}]) return;
  const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32, mask = (1 << bits) - 1;
  // Tiles go out in the order in which blocks start, so none waits for one that has not started.
  if (!thread) sums[WARPS] = atomicAdd((unsigned long long*)state + {_TICKETS} + pass, 1ull);
  if (thread <= mask)
    for (int other = 0; other < WARPS; ++other) counts[other * {_THREADS} + thread] = 0;
  __syncthreads();
  const int64_t tile = sums[WARPS];
  const int size = count - tile * TILE < TILE ? count - tile * TILE : TILE;
  const int64_t* from = items + (pass & 1) * count + tile * TILE;
  int64_t* to = items + (~pass & 1) * count;
  int* warp_counts = counts + warp * {_THREADS};

  // Rank each item among its warp's with the same digit. The padding sorts last.
  int64_t own[EACH];
  int ranks[EACH];
  #pragma unroll
  for (int k = 0; k < EACH; ++k) {{
    int at = (warp * EACH + k) * 32 + lane;
    own[k] = at < size ? from[at] : -1;
  }}
  #pragma unroll
  for (int k = 0; k < EACH; ++k) {{
    int digit = own[k] >> shift & mask;
    unsigned peers = ~0u;
    #pragma unroll
    for (int bit = 0; bit < {_DIGIT_BITS}; ++bit) {{
      if (bit >= bits) break;
      unsigned ones = __ballot_sync(~0u, digit >> bit & 1);
      peers &= digit >> bit & 1 ? ones : ~ones;
    }}
    int before = warp_counts[digit], below = __popc(peers & (1u << lane) - 1);
    __syncwarp();
    if (!below) warp_counts[digit] = before + __popc(peers);
    __syncwarp();
    ranks[k] = before + below;
  }}
  __syncthreads();

  // Each thread now stands for a digit. A published count has its pass and kind in the low byte.
  volatile int64_t* published = state + {_PUBLISHED} + thread;
  const int OWN = 2 * pass + 1, CUMULATIVE = 2 * pass + 2;
  int total = 0;
  int64_t both = 0;  // the digit's count in all tiles, above its count in this one
  if (thread <= mask) {{
    for (int other = 0; other < WARPS; ++other) total += counts[other * {_THREADS} + thread];
    published[tile * {_THREADS}] = total << 8 | OWN;
    both = state[{_COUNTS} + pass * {_THREADS} + thread] << 16 | total;
  }}
  int64_t lower = both;
  for (int step = 1; step < 32; step *= 2) {{
    int64_t found = __shfl_up_sync(~0u, lower, step);
    if (lane >= step) lower += found;
  }}
  if (lane == 31) sums[warp] = lower;
  __syncthreads();
  lower -= both;
  for (int other = 0; other < warp; ++other) lower += sums[other];
  if (thread <= mask)
    for (int other = 0, start = lower & 0xFFFF; other < WARPS; ++other) {{
      int found = counts[other * {_THREADS} + thread];
      counts[other * {_THREADS} + thread] = start;
      start += found;
    }}
  __syncthreads();
  #pragma unroll
  for (int k = 0; k < EACH; ++k) staged[warp_counts[own[k] >> shift & mask] + ranks[k]] = own[k];
  if (thread <= mask) {{
    int64_t earlier = 0;
    for (int64_t other = tile - 1; other >= 0;) {{
      int64_t found = published[other * {_THREADS}];
      if ((found & 255) < OWN) {{
        __nanosleep(20);
        continue;
      }}
      earlier += found >> 8;
      other = (found & 255) == CUMULATIVE ? -1 : other - 1;
    }}
    published[tile * {_THREADS}] = (earlier + total) << 8 | CUMULATIVE;
    destinations[thread] = (lower >> 16) + earlier - (lower & 0xFFFF);
  }}
  __syncthreads();
  for (int at = thread; at < size; at += {_THREADS}) {{
    int64_t item = staged[at];
    to[destinations[item >> shift & mask] + at] = item;
  }}
}}
"""
_TOO_MANY = "%lld indices into %lld places are too many to sort on a GPU"


@dataclass(frozen=True)
class SortedItems:
    """A sort's result. It starts in `_items` at `first()`, which only the device knows."""

    count: Expr
    limit: Expr  # the highest key, which stands for "none"
    _items: Buffer
    _point_bits: Expr
    _state: Buffer
    _passes: Expr

    def first(self, code: Code) -> Expr:
        """Returns where the sorted items start. Keys that came in order were never moved."""
        is_moved = tirx.all(self._state[_DESCENDS] != 0, (self._passes & 1) != 0)
        return code.let("first", tirx.Select(is_moved, self.count, i64(0)))

    def key(self, place: Expr) -> Expr:
        return self._items[place] >> (self._point_bits & 63)

    def point(self, place: Expr) -> Expr:
        """Returns the flat position, along the sorted axes, of the item at `place`."""
        return self._items[place] & ((i64(1) << (self._point_bits & 63)) - 1)

    def lower_bound(self, code: Code, first: Expr, key: Expr) -> Expr:
        return code.bisect(first, first + self.count, lambda place: self.key(place) < key)

    def runs(self, device: Device) -> tuple[Expr, Buffer]:
        """Returns the number of runs of equal keys below the limit, and an array of their bounds.

        There is a run for each key or for each item, whichever are fewer. Some are empty.
        """
        code, by_key = device.code, self.limit <= self.count
        runs = code.let("runs", tirx.min(self.limit, self.count))
        bounds = code.array("bounds", runs + 1, "int64", "global")
        with each_item(device, guarded(runs > 0, runs + 1, i64(0))) as run:
            first = self.first(code)
            own = guarded(run < runs, self.key(first + run), self.limit)
            key = code.let("key", guarded(by_key, run, own))
            follows = guarded(run > 0, self.key(first + run - 1) < key, TRUE)
            code.branch(
                guarded(by_key, FALSE, follows),
                lambda: code.store(bounds, run, first + run),
                lambda: code.store(bounds, run, self.lower_bound(code, first, key)),
            )
        return runs, bounds


def sort_by_key(
    device: Device, axes: Axes, key_at: Callable[[Values], Expr], limit: Expr, only_if: Expr
) -> SortedItems:
    """Sorts the points of `axes` by their keys, which run from 0 to `limit`."""
    code, each = device.code, device.thresholds.gpu_sorted_items
    count, limit = code.let("count", guarded(only_if, size(axes), i64(0))), code.let("limit", limit)
    point_bits, key_bits = _bit_length(code, count), _bit_length(code, limit)
    with code.when(tirx.all(count > 0, point_bits + key_bits > 63)):
        Failure("ValueError", _TOO_MANY, (count, limit, i64(0))).record(code, [count, limit])
        code.evaluate(throw())
    passes = code.let("passes", ceiling(key_bits, _DIGIT_BITS))
    bits = code.let("bits", ceiling(key_bits, tirx.max(passes, 1)))
    tiles = code.let("tiles", ceiling(count, _THREADS * each))
    items = code.array("items", 2 * count, "int64", "global")
    state = code.array("state", _PUBLISHED + tiles * _THREADS, "int64", "global")
    _runtime.fill_bytes(code, state, 0)

    def count_digits(phase: int, key: Expr) -> None:
        arguments = phase, tirx.address_of(state[0]), passes, bits, key
        code.evaluate(cuda_func_call("takeput_count_digits", *arguments, source_code=_COUNT_DIGITS))

    def key_of(point: Expr) -> Expr:
        return code.let("key", key_at(Variant(axes).values_at(code, point)))

    with code.when(count > 0):
        blocks = code.let("blocks", tirx.min(tiles, RESIDENT_THREADS // _THREADS))
        with launch(code, blocks, _THREADS) as (block, thread):
            count_digits(_BEGIN, i64(0))
            start, step = code.let("start", block * _THREADS + thread), blocks * _THREADS
            descends = code.cell("descends", i64(0))
            # Every thread meets the barriers, even one that finds the flag set.
            with code.when(device.proceed), code.loop("turn", ceiling(count - start, step)) as turn:
                point = code.let("point", turn * step + start)
                key, following = key_of(point), key_of(tirx.min(point + 1, count - 1))
                code.store(items, point, key << (point_bits & 63) | point)
                code.store(descends, 0, descends[0] | i64(following < key))
                count_digits(_ADD, key)
            with code.when(descends[0] != 0):
                code.store(state, _DESCENDS, i64(1))
            count_digits(_END, i64(0))
        with code.loop("digit", passes) as digit:
            shift = code.let("shift", point_bits + digit * bits)
            with launch(code, tiles, _THREADS), code.when(device.proceed):
                name, source = f"takeput_sort_pass_{each}", _PASS.replace("EACH", str(each))
                buffers = tirx.address_of(items[0]), count, tirx.address_of(state[0])
                code.evaluate(
                    cuda_func_call(name, *buffers, digit, shift, bits, source_code=source)
                )
    return SortedItems(count, limit, items, point_bits, state, passes)


def _bit_length(code: Code, number: Expr) -> Expr:
    return code.bisect(0, 63, lambda bits: (number >> (bits & 63)) > 0)
