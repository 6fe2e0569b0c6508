"""Checks on a GPU. Kernels leave notes in device memory, and the host reads them in one wait.

Nothing traps, so the context stays usable. Once a failure is noted, later kernels do nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call
from tvm.ir import StringImm

from topi import tir
from topi.tir import Buffer, Code, Expr, i64

from ..analysis import Axis, Check, Values, count, every, loads
from . import _atomics, _runtime
from ._device import Device, Variant, each_item

_FLAG = 0  # set by any thread that meets a failure
_EARLIEST = 1  # the first item that fails, counted back from the last
_KIND, _TEMPLATE = 2, 3  # the host's addresses of the exception's name and of its printf format
_NUMBERS = (4, 5, 6)
_ANY_BAD_INDEX = 7  # set if any index is bad, even one that no row reads
NOTE_WORDS = 8  # as in takeput/runtime/native/gpu_checks.c
# `in_use` is 0 until the notes are cleared, then this, then the receipt of their copy to the host.
_CLEARED = 1
_FROM_MAILBOX = 2  # the flag's value for a failure in a replay of a captured call
_SEARCH_BLOCKS = 512  # a model launches the search on every call, so it must be quick to skip
_MAIL = f"""
__device__ __forceinline__ void takeput_mail(int64_t address, int64_t* notes) {{
  int64_t* mailbox = (int64_t*)address;
  if (mailbox[{_FLAG}]) return;  // the first failure stays
  for (int word = {_KIND}; word < {_ANY_BAD_INDEX}; ++word) mailbox[word] = notes[word];
  __threadfence();
  mailbox[{_FLAG}] = {_FROM_MAILBOX};
}}
"""
_UNEXPLAINED = "indices or offsets changed while a kernel was reading them"


@dataclass(frozen=True)
class Notes:
    words: Buffer  # on the device
    in_use: Buffer  # on the host: whether `words` have been cleared, and so must be read

    def start(self, code: Code) -> None:
        with code.when(self.in_use[0].equal(0)):
            with code.when(_runtime.ask_runtime(code, "inherit", self._address).equal(0)):
                _runtime.fill_bytes(code, self.words, 0)
            code.store(self.in_use, 0, i64(_CLEARED))

    def mailbox(self, code: Code) -> Expr:
        """Returns the address at which to leave a failure during a CUDA graph's capture, or 0."""
        return _runtime.ask_runtime(code, "mailbox", i64(0))

    def post(self, code: Code) -> None:
        """Send the flag to the host now, since no later kernel has anything to add."""
        with code.when(self.in_use[0].equal(_CLEARED)):
            receipt = _runtime.ask_runtime(code, "post", self._address)
            code.store(self.in_use, 0, tirx.max(receipt, _CLEARED))

    @property
    def _address(self) -> Expr:
        return _runtime.address_of(tirx.address_of(self.words[0]))

    def unless_flagged(self, device: Device) -> Device:
        """Returns `device` changed so that its kernels do nothing once a failure is noted."""
        in_use = device.code.let("in_use", self.in_use[0])
        healthy = tirx.if_then_else(in_use != 0, self.words[_FLAG].equal(0), tir.TRUE)
        return replace(device, proceed=healthy)

    def test(self, device: Device, check: Check) -> None:
        """Set the flag if `check` fails anywhere."""
        code, device = device.code, self.unless_flagged(device)
        # This first scan divides evenly among threads, however long a row is.
        if whole := _on_whole_buffer(device, check):
            with _each_failure(device, whole):
                code.store(self.words, _ANY_BAD_INDEX, i64(1))
            device = replace(
                device, proceed=tirx.all(device.proceed, self.words[_ANY_BAD_INDEX] != 0)
            )
        with _each_failure(device, check):
            code.store(self.words, _FLAG, i64(1))

    def describe(self, device: Device, check: Check, mailbox: Expr) -> None:
        """If the flag is set and no earlier check explains it, note where `check` first fails."""
        code, words, items = device.code, self.words, _items(check)
        device = replace(
            device.with_thresholds(gpu_blocks=min(device.thresholds.gpu_blocks, _SEARCH_BLOCKS)),
            proceed=tirx.all(words[_FLAG] != 0, words[_TEMPLATE].equal(0)),
        )
        kind, template = (
            code.let("text", _runtime.address_of(StringImm(text)))
            for text in (check.failure.kind, check.failure.template)
        )
        with _each_failure(device, check) as item:
            _atomics.apply(code, "max", words[_EARLIEST], items.total - item)
        with each_item(device, i64(1)), code.when(words[_EARLIEST] > 0):
            at = items.values_at(code, code.let("item", items.total - words[_EARLIEST]))
            with _failing(code, check, at) as point, code.when(words[_TEMPLATE].equal(0)):
                for slot, number in zip(_NUMBERS, check.failure.numbers, strict=True):
                    code.store(words, slot, tir.substitute(number, point))
                code.store(words, _KIND, kind)
                code.store(words, _TEMPLATE, template)
                with code.when(mailbox != 0):
                    pointer = tirx.address_of(words[0])
                    code.evaluate(
                        cuda_func_call("takeput_mail", mailbox, pointer, source_code=_MAIL)
                    )

    @contextmanager
    def when_flagged(self, code: Code, mailbox: Expr | int = 0) -> Iterator[None]:
        """Waits for the checks, and if the flag is set runs the block and raises.

        With a mailbox it does not wait. It always runs the block, and never raises.
        """
        seen, is_captured = code.array("seen", NOTE_WORDS, "int64"), i64(mailbox) != 0
        code.store(seen, _FLAG, i64(0))
        self.post(code)
        with code.when(self.in_use[0] != _CLEARED):
            code.store(seen, 0, self.in_use[0])
            _runtime.ask_runtime(code, "collect", _runtime.address_of(tirx.address_of(seen[0])))
        with code.when(tirx.all(self.in_use[0].equal(_CLEARED), tirx.Not(is_captured))):
            _runtime.download(code, self.words, seen)
            _runtime.wait(code)
        with code.when(tirx.any(is_captured, seen[_FLAG] != 0)):
            yield
        with code.when(seen[_FLAG] != 0):
            with code.when(seen[_TEMPLATE].equal(0)):
                _runtime.download(code, self.words, seen)
                _runtime.wait(code)
            with code.when(seen[_TEMPLATE].equal(0)):
                tir.raise_formatted(
                    code, StringImm("RuntimeError"), StringImm(_UNEXPLAINED), [i64(0)] * 3
                )
            kind, template = (_runtime.pointer_to(seen[slot]) for slot in (_KIND, _TEMPLATE))
            tir.raise_formatted(code, kind, template, [seen[slot] for slot in _NUMBERS])


def _on_whole_buffer(device: Device, check: Check) -> Check | None:
    """Returns a check along ragged rows as a check of their whole index array, or else None."""
    found, place = loads(check.valid), tir.variable("place")
    if not found or not loads([axis.extent for axis in check.axes]):
        return None
    index = found[-1]  # the outermost
    anywhere = index.source[place]
    valid = tir.rewrite(check.valid, type(index), lambda x: anywhere if tir.equal(x, index) else x)
    if any(tir.uses(valid, x.var) for x in check.axes) or not device.memory.is_compact(
        index.source
    ):
        return None
    return replace(check, axes=(Axis(place, count(index.source)),), valid=valid)


def _items(check: Check) -> Variant:
    """Returns the items of a check, one per thread. Each thread loops over the ragged axes."""
    return Variant(tuple(axis for axis in check.axes if not loads(axis.extent)))


@contextmanager
def _each_failure(device: Device, check: Check) -> Iterator[Expr]:
    code, items = device.code, _items(check)
    with each_item(device, items.total) as item, _failing(code, check, items.values_at(code, item)):
        yield item


@contextmanager
def _failing(code: Code, check: Check, at: Values) -> Iterator[Values]:
    ragged = tuple(axis for axis in check.axes if loads(axis.extent))
    with (
        every(code, ragged, at) as step,
        code.when(tirx.Not(tir.substitute(check.valid, at | step))),
    ):
        yield at | step
