"""Pins batches and copies them to a device, off the training thread."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import aclosing
from typing import Any

from asyncdata.errors import Error, require, warn
from asyncdata.loader.delivery import Delivery
from asyncdata.pipeline.chunks import Chunks
from asyncdata.runtime.threads import Threads


def check_device(device: Any) -> Any:
    if device is None:
        return None
    torch = require("torch", "torch", "Loader(device=...)")
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must name a torch device, such as 'cuda:0': {error}") from None
    if device.type not in ("cpu", "meta"):
        module = getattr(torch, device.type, None)
        count = module.device_count() if module and module.is_available() else 0
        if (device.index or 0) >= count:
            raise Error(
                f"Loader(device={str(device)!r}) cannot be used: "
                f"torch {torch.__version__} finds {count} such devices."
            )
    return device


class DeviceCopier:
    """Make it in the training thread, whose current device and stream it notes."""

    def __init__(self, device: Any, pin: bool) -> None:
        torch = self._torch = require("torch", "torch", "Loader(pin_memory=True)")
        self._device = device
        self._stream: Any = None
        self._consumer: Any = None
        accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        self._pin = pin and accelerator is not None and accelerator.type != "mps"  # MPS shares its memory.
        if pin and accelerator is None:
            warn("pin_memory does nothing, as torch finds no accelerator.")
        self._index = torch.cuda.current_device() if self._pin and torch.cuda.is_available() else None
        if device is not None and device.type == "cuda":
            self._index = torch.cuda.current_device() if device.index is None else device.index
            self._device, self._pin = torch.device("cuda", self._index), True
            self._stream, self._consumer = (
                torch.cuda.Stream(self._device),
                torch.cuda.current_stream(self._device),
            )

    @property
    def allocator(self) -> Callable[[int], Any] | None:
        """Makes pinned bytes, if batches are to be pinned. A batch that is made in them needs no copy."""
        return self._allocate if self._pin else None

    async def moved(self, chunks: Chunks, threads: Threads) -> Chunks:
        """One batch to a chunk, so that no more than `prefetch` of them wait on the device."""
        async with aclosing(chunks):
            async for chunk in chunks:
                for k, batch in enumerate(chunk.items, 1):
                    after = _at(chunk.after, k)
                    if type(batch) is not Delivery:
                        batch = await threads.run(self._move, batch)
                    elif not batch.absent:
                        batch = dataclasses.replace(batch, batch=await threads.run(self._move, batch.batch))
                    yield type(chunk)([batch], after)

    def _allocate(self, size: int) -> Any:
        self._choose_device()
        return self._torch.empty(size, dtype=self._torch.uint8, pin_memory=True)

    def _choose_device(self) -> None:
        if self._index is not None:  # Each thread starts on device 0, and would make a context there.
            self._torch.cuda.set_device(self._index)

    def _move(self, batch: Any) -> Any:
        self._choose_device()
        if self._stream is None:
            return self._value(batch)
        with self._torch.cuda.stream(self._stream):
            moved = self._value(batch)
        self._stream.synchronize()  # Now it is ready for any stream, and its source may be overwritten.
        return moved

    def _value(self, value: Any) -> Any:
        """An object's own methods know best. Those of a `PackedSequence` leave its sizes on the CPU."""
        if isinstance(value, self._torch.Tensor):
            return self._tensor(value)
        if self._pin and callable(getattr(type(value), "pin_memory", None)):
            value = _result(value, value.pin_memory())
            if self._device is None:
                return value
        if self._device is None or not callable(getattr(type(value), "to", None)):
            return _each_part(value, self._value)
        if self._consumer is None:
            return _result(value, value.to(self._device))
        with self._torch.cuda.stream(self._consumer):  # Its tensors are out of reach for `record_stream`.
            moved = _result(value, value.to(self._device))
        self._stream.wait_stream(self._consumer)
        return moved

    def _tensor(self, tensor: Any) -> Any:
        if self._stream is not None and tensor.is_cuda:  # A stage made it, in that device's default stream.
            self._stream.wait_stream(self._torch.cuda.default_stream(tensor.device))
        if self._pin and tensor.is_cpu:
            tensor = tensor.pin_memory()
        if self._device is not None:
            tensor = tensor.to(self._device, non_blocking=self._stream is not None)
        if self._consumer is not None:  # Or its memory could be reused while a step still reads it.
            tensor.record_stream(self._consumer)
        return tensor


def _at(after: Callable[[int], Any], k: int) -> Callable[[int], Any]:
    return lambda _: after(k)


def _result(value: Any, returned: Any) -> Any:
    """A method that works in place may return nothing."""
    return value if returned is None else returned


def _each_part(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a container, of the same type. Anything else stays as it is."""
    if isinstance(value, Mapping):
        parts = {name: change(part) for name, part in value.items()}
        if not isinstance(value, MutableMapping):
            return parts
        mapping = copy.copy(value)
        for name, part in parts.items():
            mapping[name] = part
        return mapping
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([change(part) for part in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, change(getattr(value, field.name)))
        return record
    return value
