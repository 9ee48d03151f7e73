"""Holds the batches of the steps that are not yet known to be sound. It copies none."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, strided

from gradlens_otel.collectors.origin.looks import Held, named_tensors
from gradlens_otel.torch_access import copier as copiers

HOST_BYTES, DEVICE_BYTES = 256 << 20, 64 << 20
_MOST = 64  # batches in a step. Each tensor from a worker keeps a file open
_FLAT = (list, tuple, dict)
_DEVICE_WEIGHT = HOST_BYTES // DEVICE_BYTES


class Batches:
    """A loader's batch belongs to the step that it was fetched in, unless the model's input shows otherwise."""

    def __init__(self) -> None:
        # A step's one batch, while it has no other, which saves the usual step all that follows.
        # It has plain tensors on the host, and comes with their places, their source and the first of them.
        self.only: tuple[Any, Any, int, Tensor | None] | None = None
        self.fetched: list[Held] = []  # and not yet seen to reach the model
        self.used: list[Held] = []
        self.size = 0  # of all that is held, earlier steps' too. A device's bytes weigh more
        self.matched = 0  # the iterator whose batch was the model's input in this step
        self.passes = 0  # backward, in this step
        self.reads_ahead = False  # the loop fetched twice before it trained once
        self._lags = False  # and so far it has stayed one batch ahead
        self._fresh = 0  # the iterator whose first batch has had no pass yet

    def loaded(self, batch: Any, places: Any, source: int, first: bool) -> None:
        if first or self._fresh == source:
            self.reads_ahead = not first and not self.passes and bool(self.fetched or self.only)
            self._fresh, self._lags = source if first else 0, self.reads_ahead
        kind = type(batch)
        if self.only is None and not (self.fetched or self.used) and kind in _FLAT and batch:
            for one in batch.values() if kind is dict else batch:
                if type(one) is not Tensor or one.requires_grad or not copiers.on_host(one):
                    break
            else:  # the loop may put other tensors into its own list
                self.only = (kind(batch), places, source, None if kind is dict else batch[0])
                return
        self._spread()
        self._hold(batch, self.fetched, places, source)

    def fed(self, arguments: Any) -> None:
        """The model is called with these. Beside a loader's batch, a device's are not held."""
        self._spread()
        first = arguments[0] if type(arguments) is tuple and arguments else None
        for place, held in enumerate(self.fetched):
            for tensor in held.tensors.values():
                if tensor is first:
                    self.matched = held.source
                    self.used.append(self.fetched.pop(place))
                    if place:
                        self._drop_passed_over(place, held.source)
                    return
        if not self.fetched or (type(first) is Tensor and copiers.on_host(first)):
            self._hold(arguments, self.used, None, 0)

    def of_step(self) -> list[Held]:
        self._spread()
        return self.used + [one for one in self.fetched if one.source != self.matched]

    def of_last_pass(self) -> list[Held]:
        """As far as that can be told."""
        batches = self.of_step()
        loaded = [one for one in batches if one.source]
        if self.matched or len({one.source for one in loaded}) > 1:
            return self.used[-1:] + batches[len(self.used) :]
        fed = [one for one in batches if not one.source][-1:]
        return (loaded[self.passes - 1 : self.passes] or loaded) + fed

    def end_step(self) -> list[Held]:
        """Gives the step's batches, which count as held until they are given to `release`."""
        self._spread()
        batches = self.used
        if self.fetched:
            surplus = len(self.fetched) - self.passes
            self._lags = self._lags and surplus <= 1  # or it takes several batches for a pass
            coming = [one for one in self.fetched if one.source == self.matched]
            if not self.matched and self._lags and surplus == 1:
                coming = [self.fetched.pop()]
            batches, self.fetched = self.of_step(), coming
        self.used, self.matched, self.passes = [], 0, 0
        return batches

    def release(self, batches: Iterable[Held]) -> None:
        for held in batches:
            self.size -= held.size

    def _spread(self) -> None:
        if self.only is not None:
            (batch, places, source, _), self.only = self.only, None
            self._hold(batch, self.used if source in (0, self.matched) else self.fetched, places, source)

    def _hold(self, batch: Any, among: list[Held], places: Any, source: int) -> None:
        kind = type(batch)
        tensors = (
            dict(enumerate(batch))
            if kind is list or kind is tuple
            else dict(batch)
            if kind is dict
            else {0: batch}
        )
        for tensor in tensors.values():
            if (
                type(tensor) is not Tensor
                or tensor.requires_grad
                or tensor.layout is not strided
                or tensor.is_nested
            ):
                tensors = named_tensors(batch)
                break
        size = 0
        for tensor in tensors.values():
            size += tensor.nbytes if copiers.on_host(tensor) else _DEVICE_WEIGHT * tensor.nbytes
        if len(among) >= _MOST:
            self.size -= among.pop(0).size
        if self.size + size > HOST_BYTES:
            tensors, size = {}, 0
        self.size += size
        among.append(Held(tensors, places, source, size))

    def _drop_passed_over(self, place: int, source: int) -> None:
        self.release([one for one in self.fetched[:place] if one.source == source])
        self.fetched[:place] = [one for one in self.fetched[:place] if one.source != source]


def without_overwritten(batches: list[Held], later: list[Held]) -> list[Held]:
    """A loader that fills the same buffer again has left a later batch in an earlier one's tensor."""
    kept = []
    for place, held in enumerate(batches):
        others = [one for one in (*batches[place + 1 :], *later) if bool(one.source) == bool(held.source)]
        reused = {tensor.data_ptr() for one in others if one is not held for tensor in one.tensors.values()}
        tensors = {key: one for key, one in held.tensors.items() if one.data_ptr() not in reused}
        kept.append(Held(tensors, held.places, held.source))
    return kept
