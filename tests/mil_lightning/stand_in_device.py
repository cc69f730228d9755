"""Torch's `meta` device in a GPU's place. It holds no values, so every call that would wait for some shows."""

import traceback
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

META, aten = torch.device("meta"), torch.ops.aten


class Waits(TorchDispatchMode):
    """Lists the calls that fetch a value from the device, or copy to it other than by `send`.

    An operation whose shape depends on values raises an error, as does one that mixes the devices.
    """

    def __init__(self, *already_there):
        super().__init__()
        self.places, self._known = [], {id(each.untyped_storage()): each for each in already_there}

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        given = _tensors_in((arguments, options))
        on_device = [each for each in given if each.is_meta]
        # A list that becomes a tensor on the device passes no operation, so it shows by its unknown storage.
        if any(id(each.untyped_storage()) not in self._known for each in on_device):
            self._note()
        if operation is aten._local_scalar_dense.default and on_device:
            self._note()
            return 0
        if operation is aten._to_copy.default and options.get("device", given[0].device) != given[0].device:
            self._note()
            if on_device:
                return torch.zeros(given[0].shape, dtype=options.get("dtype", given[0].dtype))
        elif on_device and any(each.is_cpu and each.ndim for each in given):  # such as an index
            self._note()
        result = operation(*arguments, **options)
        self._known |= {id(each.untyped_storage()): each for each in on_device + _tensors_in(result)}
        return result

    def _note(self):
        frames = [each for each in traceback.extract_stack()[:-2] if "site-packages" not in each.filename]
        if frames[-1].name != "send":
            self.places.append(f"{Path(frames[-1].filename).name}: {frames[-1].line}")


def _tensors_in(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]
