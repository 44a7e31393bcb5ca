"""Two pretend accelerators. They compute on the CPU but, like CUDA, refuse to mix devices.

Importing this registers them with torch for good, through a private API. So it needs a process of its own.
"""

from contextlib import contextmanager, nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_RESHAPING = {aten.resize_, aten.squeeze_, aten.unsqueeze_, aten.transpose_, aten.t_}


class _Module(backend_registration._DummyBackendModule):
    def is_available(self):
        return False  # or libraries would choose it by themselves

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, *_):
        return torch.get_rng_state()

    def set_rng_state(self, state, *_):
        torch.set_rng_state(state)

    def device(self, *_):
        return nullcontext()


backend_registration._setup_privateuseone_for_python_backend(rename="pretend", backend_module=_Module())
FIRST, SECOND = torch.device("pretend:0"), torch.device("pretend:1")


class WrongDevice(RuntimeError):
    pass


class Placed(torch.Tensor):
    """A CPU tensor that says it is elsewhere."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, device):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        made = cls._make_wrapper_subclass(cls, values.shape, **layout, dtype=values.dtype, device=device)
        made.on_cpu = values
        return made

    def __repr__(self):
        return f"{self.on_cpu} on {self.device}"

    def numpy(self, force=False):
        if not force:
            raise WrongDevice(f"numpy cannot read a tensor on {self.device}")
        return self.on_cpu.numpy(force=True)

    def tolist(self):
        return self.on_cpu.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})


def _is_ours(device):
    return device is not None and torch.device(device).type == FIRST.type


def _check(operator, args, tensors):
    """A copy may cross devices. A CPU tensor may be a number, or an index into any device's tensor."""
    if operator.overloadpacket is aten.copy_:
        return
    if operator.overloadpacket in _INDEXING:
        indices = [index for index in args[1] if isinstance(index, Placed)]
        tensors = [args[0], *indices, *args[2:3]]
    if operator.__name__.startswith(("_foreach_", "_fused_")):  # each place of the lists stands alone
        groups = zip(*(own for own in args if isinstance(own, list) and own), strict=True)
    else:
        groups = [tensors]
    for group in groups:
        placed = {t.device for t in group if isinstance(t, Placed) or (torch.is_tensor(t) and t.ndim)}
        if len(placed) > 1:
            raise WrongDevice(f"{operator} got tensors on {' and '.join(sorted(map(str, placed)))}")


def _dispatch(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    found = next((tensor.device for tensor in tensors if isinstance(tensor, Placed)), None)
    if found is None and not _is_ours(kwargs.get("device")):
        return operator(*args, **kwargs)
    _check(operator, args, tensors)
    device = kwargs.get("device") or found
    given = {id(getattr(tensor, "on_cpu", tensor)): tensor for tensor in tensors}
    plain, options = tree_map(lambda leaf: getattr(leaf, "on_cpu", leaf), (args, kwargs))
    result = operator(*plain, **options | ({"device": "cpu"} if _is_ours(options.get("device")) else {}))
    if not operator._schema.is_mutable:
        return tree_map(lambda t: Placed(t, device) if torch.is_tensor(t) and _is_ours(device) else t, result)
    assert operator.overloadpacket not in _RESHAPING, "the wrapper would keep its old shape"
    return tree_map(lambda leaf: given.get(id(leaf), leaf), result)


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})


class _Literals(TorchFunctionMode):
    """torch turns Python's lists and numbers into tensors on a device without asking the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in (torch.tensor, torch.as_tensor) and _is_ours(kwargs.get("device")):
            device = kwargs.pop("device")
            return function(*args, **kwargs).to(device)
        if args and isinstance(own := args[0], Placed):
            if function in (torch.Tensor.new_tensor, torch.Tensor.quantile):  # which reshapes in place
                return function(own.on_cpu, *args[1:], **kwargs).to(own.device)
            if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
                index = args[1] if isinstance(args[1], tuple) else (args[1],)
                index = tuple(torch.tensor(i, dtype=torch.long) if isinstance(i, list) else i for i in index)
                values = [v if torch.is_tensor(v) else own.new_full((), v) for v in args[2:]]
                args = (own, index, *values)
        return function(*args, **kwargs)


@contextmanager
def pretending():
    with _Literals(), _Operators(), torch.autograd.set_multithreading_enabled(False):
        yield
