"""torch, NumPy and DLPack arrays behind one small interface. torch is used only if it is loaded."""

import math
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from kernmill.errors import ArgumentError
from kernmill.runtime.call import dlpack
from kernmill.runtime.drivers import devices
from kernmill.runtime.dtypes import DTYPES, short_name

ALIGNMENT = 64
Shape = tuple[int, ...]


class Facts(NamedTuple):
    """All that is known about an array but its address. Strides count elements."""

    dtype: str
    shape: Shape
    strides: Shape
    device: str
    writable: bool = True
    negated: bool = False  # torch may leave the sign of a view's values to whoever reads them.


def dense_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_dense(facts: Facts, first_axis: int = 0) -> bool:
    """Whether the axes from `first_axis` on are contiguous."""
    axes = list(zip(facts.shape, facts.strides, dense_strides(facts.shape), strict=True))
    return 0 in facts.shape or all(n == 1 or has == due for n, has, due in axes[first_axis:])


def aligned_empty(shape: Shape, dtype: str) -> Any:
    size = math.prod(shape) * DTYPES[dtype].size
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(DTYPES[dtype].long_name).reshape(shape)


class Family:
    """Arrays of any library that speaks DLPack. Results come back as NumPy or device arrays."""

    # Given some arrays, makes a quick test that others have their types, shapes and strides.
    make_test: Callable[..., Callable[..., bool]] | None = None
    has_gradients = False

    def key(self, array: Any) -> Hashable:
        """Equal for arrays with equal facts, and quick to make."""
        return self.facts(array)

    def facts(self, array: Any) -> Facts:
        _, dtype, shape, strides, device, writable = dlpack.read(array)
        return Facts(dtype, shape, strides or dense_strides(shape), device, writable)

    def address(self, array: Any) -> int:
        return dlpack.read(array).address

    def check_memory(self, array: Any) -> None:
        """Raises unless all of the array's elements are at its address."""

    def allocator(self, shape: Shape, dtype: str, device: str) -> Callable[[], Any]:
        """A function that makes dense, aligned, uninitialized arrays."""
        if device == "cpu":
            return partial(aligned_empty, shape, dtype)
        from kernmill.runtime.executors.iree_gpu import DeviceArray

        return partial(DeviceArray, shape, dtype, devices.gpu(device))

    def dense(self, array: Any) -> Any:
        """A contiguous, aligned copy."""
        if self.facts(array).device != "cpu":
            raise ArgumentError("a GPU array that is not torch's cannot be copied to suit a kernel")
        return NUMPY.from_numpy(self.to_numpy(array), "cpu")

    def view(self, array: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        """Other elements of the array's memory, from `offset` elements after its first."""
        facts = self.facts(array)._replace(shape=shape, strides=strides)
        if facts.device != "cpu":
            raise ArgumentError("a view of a GPU array that is not torch's cannot be returned")
        view = view_of(self.address(array) + offset * DTYPES[facts.dtype].size, facts, array)
        view.flags.writeable = facts.writable
        return view

    def to_numpy(self, array: Any) -> Any:
        """The array on the host: the same memory, if it is there already."""
        self.check_memory(array)
        facts = self.facts(array)
        if facts.device == "cpu":
            return view_of(self.address(array), facts, owner=array)
        host = np.empty(extent(facts), np.uint8)
        devices.gpu(facts.device).copy(host.ctypes.data, self.address(array), host.nbytes)
        return view_of(host.ctypes.data, facts, owner=host)

    def from_numpy(self, host: Any, device: str) -> Any:
        array = self.allocator(host.shape, short_name(host.dtype), device)()
        if device == "cpu":
            self.to_numpy(array)[...] = host
        else:
            host = np.ascontiguousarray(host)
            address = (family_of(array) or self).address(array)  # NumPy has no arrays there.
            devices.gpu(device).copy(address, host.ctypes.data, host.nbytes)
        return array


class _NumPy(Family):
    def key(self, array: Any) -> Hashable:
        return array.dtype, array.shape, array.strides, array.flags.num

    def facts(self, array: Any) -> Facts:
        if not array.flags.aligned or not array.itemsize:
            raise ArgumentError("expected an array whose elements are aligned in memory")
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return Facts(short_name(array.dtype), array.shape, strides, "cpu", array.flags.writeable)

    def address(self, array: Any) -> int:
        return array.ctypes.data

    def to_numpy(self, array: Any) -> Any:
        return array


class _Torch(Family):
    has_gradients = True

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self.address = self._torch.Tensor.data_ptr  # type: ignore[method-assign]
        if guards := getattr(self._torch._C._dynamo.guards, "TensorGuards", None):
            # What torch.compile checks its own inputs with, in one native call.
            static = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
            self.make_test = lambda *tensors: guards(*tensors, **static).check

    def key(self, array: Any) -> Hashable:
        try:
            strides = array.is_contiguous() or (array.stride(), array.is_neg())
            return array.dtype, array.shape, strides, array.is_cpu or array.device
        except RuntimeError:  # A sparse or nested tensor, which `facts` refuses.
            return array.layout

    def facts(self, array: Any) -> Facts:
        if array.layout != self._torch.strided or array.is_nested:
            raise ArgumentError(f"expected a strided tensor, got layout {array.layout}")
        kind = short_name(array.dtype), tuple(array.shape)
        return Facts(*kind, array.stride(), str(array.device), negated=array.is_neg())

    def check_memory(self, array: Any) -> None:
        expected = "expected a tensor with memory of its own"
        if is_wrapper(type(array)):
            raise ArgumentError(f"{expected}, got {type(array).__name__}")
        try:
            address, size = array.data_ptr(), array.untyped_storage().nbytes()
        except RuntimeError:
            raise ArgumentError(f"{expected}, got one without storage, as vmap makes") from None
        if array.is_meta or not array.numel():
            return
        last = sum((n - 1) * stride for n, stride in zip(array.shape, array.stride(), strict=True))
        if not address or (array.storage_offset() + last + 1) * array.element_size() > size:
            raise ArgumentError(f"{expected}, got one whose storage was freed or shrunk")

    def view(self, array: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        return array.as_strided(shape, strides, array.storage_offset() + offset)

    def to_numpy(self, array: Any) -> Any:
        return super().to_numpy(array.resolve_neg())

    def allocator(self, shape: Shape, dtype: str, device: str) -> Callable[[], Any]:
        element = getattr(self._torch, DTYPES[dtype].long_name)
        strides = dense_strides([max(size, 1) for size in shape])
        # What torch.compile's own code allocates with. It takes a third of the time.
        quick = getattr(self._torch._C._dynamo.guards, "_empty_strided_cpu", None)
        if quick and device == "cpu":
            return partial(quick, tuple(shape), strides, element)
        empty, place = self._torch.empty_strided, self._torch.device(device)
        return lambda: empty(shape, strides, dtype=element, device=place)

    def dense(self, array: Any) -> Any:
        return array.detach().clone(memory_format=self._torch.contiguous_format)


DLPACK, NUMPY = Family(), _NumPy()


@cache
def torch_family() -> Family:
    return _Torch()


def family_of_type(kind: type) -> Family | None:
    """None for a type that is not an array."""
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
        return torch_family()
    if issubclass(kind, np.ndarray):
        return NUMPY
    return DLPACK if hasattr(kind, "__dlpack__") else getattr(kind, "_array_family", None)


def is_wrapper(kind: type) -> bool:
    """Whether a type is a torch tensor whose address means nothing: a FakeTensor or a DTensor."""
    torch = sys.modules.get("torch")
    dispatch = getattr(kind, "__torch_dispatch__", None)
    return bool(torch and dispatch and dispatch is not torch.Tensor.__torch_dispatch__)


def family_of(value: object) -> Family | None:
    return family_of_type(type(value))


def describe(name: str, value: object) -> tuple[Family, Facts]:
    if (family := family_of(value)) is None:
        raise ArgumentError(f"{name}: expected a tensor, got {type(value).__name__}")
    try:
        return family, family.facts(value)
    except ArgumentError as why:
        raise ArgumentError(f"{name}: {why}") from None


def check_memory(name: str, array: Any) -> None:
    family, _ = describe(name, array)
    try:
        family.check_memory(array)
    except ArgumentError as why:
        raise ArgumentError(f"{name}: {why}") from None


def extent(facts: Facts) -> int:
    """Bytes from the first element to the end of the last."""
    if 0 in facts.shape:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(facts.shape, facts.strides, strict=True))
    return (last + 1) * DTYPES[facts.dtype].size


class _Borrowed:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def view_of(address: int, facts: Facts, owner: object = None) -> Any:
    """A NumPy array over memory that `owner` keeps alive."""
    dtype = DTYPES[facts.dtype]
    interface = {
        "version": 3,
        "data": (address or ALIGNMENT, False),  # An empty tensor may have a null address.
        "typestr": f"<u{dtype.size}",
        "shape": facts.shape,
        "strides": tuple(stride * dtype.size for stride in facts.strides),
    }
    return np.asarray(_Borrowed(interface, owner)).view(dtype.long_name)
