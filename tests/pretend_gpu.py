"""A device that computes on the processor, but is as strict as a GPU.

Its tensors do not mix with the host's and do not turn into arrays. As on Apple's MPS, it has no float64.
So it finds a missing `.to(device)` or `.cpu()`. It says nothing about a real GPU's kernels, memory or speed.
"""

import os

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "pretend"
aten = torch.ops.aten
COPYING = {aten.copy_, aten._to_copy}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # their indices may be on the host
MAKING = ["empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step"]
kernels = torch.library.Library("aten", "IMPL")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        if held.dtype == torch.float64:
            raise TypeError("this device has no float64")
        layout = dict(strides=held.stride(), storage_offset=held.storage_offset(), dtype=held.dtype)
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=f"{NAME}:0", **layout)
        tensor.held = held
        return tensor

    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return OnDevice(parts["held"])

    def __reduce_ex__(self, protocol):
        return self.cpu().__reduce_ex__(protocol)

    def untyped_storage(self):
        return self.held.untyped_storage()

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, _, args=(), kwargs=None):
        check_devices(operation.overloadpacket, args, kwargs)
        result = on_host(operation, *args, **kwargs)
        return return_and_correct_aliasing(operation, args, kwargs, result)


def check_devices(operation, args, kwargs):
    if operation not in COPYING:
        for tensor in tree_leaves([args[0], args[2:]] if operation in INDEXING else [args, kwargs]):
            if isinstance(tensor, torch.Tensor) and not isinstance(tensor, OnDevice) and tensor.ndim:
                raise RuntimeError(f"{operation} is given tensors of two devices")


def on_host(operation, *args, **kwargs):
    def for_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return value.held if isinstance(value, OnDevice) else value

    result = operation(*tree_map(for_host, args), **tree_map(for_host, kwargs))
    return result if kwargs.get("device") == torch.device("cpu") else tree_map_only(torch.Tensor, OnDevice, result)


def install():
    """For good: call it in a process of its own."""
    _setup_privateuseone_for_python_backend(NAME)
    getattr(torch, NAME).get_amp_supported_dtype = lambda: [torch.bfloat16]
    for name in MAKING:
        packet, _, overload = name.partition(".")
        operation = getattr(getattr(aten, packet), overload or "default")
        kernels.impl(name, lambda *args, op=operation, **kwargs: on_host(op, *args, **kwargs), "PrivateUse1")
    kernels.impl("_copy_from", lambda source, target, *_: (target.held.copy_(source), target)[1], "PrivateUse1")


def use_real():
    """In its place, and in fp32, so that the results can be held against the processor's."""
    del os.environ["CUDA_VISIBLE_DEVICES"]
    torch.cuda.is_bf16_supported, torch.backends.cudnn.allow_tf32 = lambda **_: False, False
