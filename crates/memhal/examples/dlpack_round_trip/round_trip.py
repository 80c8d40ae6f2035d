"""Passes memory between memhal and NumPy, PyTorch, CuPy or JAX, and checks that nothing is copied.

usage: round_trip.py LIBRARY [numpy] [torch] [cupy] [jax]

LIBRARY is lib.rs, built. `numpy` uses host memory; the others need a CUDA device, and also print
which kinds of memory the library takes.
"""

import atexit
import ctypes
import sys
import weakref
from ctypes import c_bool, c_char_p, c_float, c_size_t, c_void_p, py_object

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
# By whether the tensor is from before DLPack 1.0. A capsule borrows its name, so these must stay.
FRESH = {False: b"dltensor_versioned", True: b"dltensor"}
USED = {False: b"used_dltensor_versioned", True: b"used_dltensor"}
# The device type of each kind of memory on cuda:0, when no device is chosen.
OWN_TYPES = {"device": CUDA, "pinned": CUDA_HOST, "mapped": CUDA_HOST, "managed": CUDA_MANAGED, "host": CPU}
# Offsets in elements: 20 bytes, and 256.
UNALIGNED, ALIGNED = 5, 64


def declare(library, name, result, *parameters):
    function = getattr(library, name)
    function.restype, function.argtypes = result, parameters
    return function


def checked(result, *_):
    if result is None:
        raise BufferError(last_error().decode())
    return result


rust = ctypes.CDLL(sys.argv[1])
last_error = declare(rust, "last_error", c_char_p)
declare(rust, "count", c_void_p, c_char_p, c_char_p, c_size_t).errcheck = checked
declare(rust, "import_tensor", c_void_p, c_void_p, c_bool, c_bool, c_void_p).errcheck = checked
declare(rust, "reverse", c_void_p, c_void_p).errcheck = checked
declare(rust, "sum", c_float, c_void_p)
declare(rust, "address", c_void_p, c_void_p).errcheck = checked
declare(rust, "address_on_gpu", c_void_p, c_void_p).errcheck = checked
declare(rust, "export_tensor", c_void_p, c_void_p, c_char_p, c_bool, c_void_p).errcheck = checked
# A deleter that still waits for the GIL when Python shuts down would abort the process.
atexit.register(declare(rust, "trim", None))
new_capsule = declare(ctypes.pythonapi, "PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
open_capsule = declare(ctypes.pythonapi, "PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
capsule_name = declare(ctypes.pythonapi, "PyCapsule_GetName", c_char_p, py_object)
rename_capsule = declare(ctypes.pythonapi, "PyCapsule_SetName", ctypes.c_int, py_object, c_char_p)


class Array:
    """memhal's memory, for one call of a library's from_dlpack."""

    def __init__(self, handle, device_type, legacy=False, device=None):
        self.handle = handle
        self.device_type = device_type
        self.legacy = legacy
        self.device = device
        self.address = rust.address_on_gpu(handle) if device == b"cuda:0" else rust.address(handle)

    def __dlpack_device__(self):
        return self.device_type, 0

    def __dlpack__(self, *, stream=None, max_version=None, **_):
        legacy = self.legacy or max_version is None
        if self.device_type == CUDA and stream is None:
            stream = 1  # the legacy default stream
        raw = rust.export_tensor(self.handle, self.device, legacy, stream)
        return new_capsule(raw, FRESH[legacy], None)


def take(tensor, legacy=False, stream=None, read_only=False):
    """Imports `tensor` into memhal."""
    capsule = tensor.__dlpack__(stream=stream, max_version=None if legacy else (1, 0))
    # A producer may give the old form whichever was asked for.
    legacy = capsule_name(capsule) == FRESH[True]
    raw = open_capsule(capsule, FRESH[legacy])
    rename_capsule(capsule, USED[legacy])
    return rust.import_tensor(raw, legacy, read_only, stream)


def reverse(tensor, legacy=False, **options):
    """Gives `tensor` to memhal, which reverses its elements in place."""
    return Array(rust.reverse(take(tensor, legacy, **options)), tensor.__dlpack_device__()[0], legacy)


failures = []


def expect(condition, what):
    if not condition:
        failures.append(what)
    print(f"{'ok' if condition else 'FAILED'}: {what}")


def refusal(tensor, **options):
    try:
        reverse(tensor, **options)
    except BufferError as error:
        return str(error)
    return ""


def check_read_only(name, tensor, address, stream=None):
    """`tensor` holds 0 to 11."""
    for legacy in (False, True):
        handle = take(tensor, legacy, stream, read_only=True)
        expect(rust.address(handle) == address and rust.sum(handle) == 66, f"memhal reads {name} in place")
        reason = refusal(tensor, legacy=legacy, stream=stream, read_only=True)
        expect("read-only" in reason, "and does not write it once it is marked read-only")


def survey(name, from_dlpack, address_of, must_share, offset=ALIGNED):
    """Offers a library every kind of memory on cuda:0, as every type of tensor that it can be.

    It must share those whose device type is in `must_share`, and may refuse or copy the others.
    """
    for kind, own_type in OWN_TYPES.items():
        forms = [("into_dlpack", None, own_type), ("on cuda:0", b"cuda:0", CUDA)]
        if kind != "device":
            forms.append(("on host", b"host", CPU))
        for form, device, device_type in forms:
            ours = Array(rust.count(b"cuda:0", kind.encode(), offset), device_type, device=device)
            try:
                theirs = from_dlpack(ours)
            except Exception as error:  # each library raises a type of its own
                outcome = f"refuses ({str(error).splitlines()[0]})"
            else:
                outcome = "shares" if address_of(theirs) == ours.address else "copies"
                try:
                    # The addition runs where the library takes the tensor to be.
                    values = sum((theirs + 1).tolist(), [])
                except Exception:
                    values = [value + 1 for value in sum(theirs.tolist(), [])]
                    outcome += ", but cannot compute on it"
                if values != list(range(1, 13)):
                    outcome = "reads wrong values"
            is_allowed = device_type not in must_share and outcome != "reads wrong values"
            what = f"{name}, {kind} memory at byte {4 * offset}, {form} (type {device_type}): {outcome}"
            expect(outcome == "shares" or is_allowed, what)


def with_numpy():
    import numpy as np

    for legacy in (False, True):
        ours = Array(rust.count(b"host", b"host", UNALIGNED), CPU, legacy)
        theirs = np.from_dlpack(ours)
        expect(theirs.ctypes.data == ours.address, "NumPy sees memhal's address")
        expect(np.array_equal(theirs, np.arange(12).reshape(3, 4)), "NumPy sees memhal's values")

        base = np.arange(20, dtype=np.float32)
        part = base[7:19].reshape(4, 3)
        references = sys.getrefcount(part)
        ours = reverse(part, legacy)
        back = np.from_dlpack(ours)
        expect(part.ctypes.data == ours.address == back.ctypes.data, "a round trip keeps the address")
        expect(base.tolist() == [*range(7), *range(18, 6, -1), 19], "memhal wrote just that part")
        expect(sys.getrefcount(part) == references + 1, "memhal holds the array")
        del back
        rust.trim()
        expect(sys.getrefcount(part) == references, "its deleter ran once")

    expect("contiguous" in refusal(part.T), "a transposed array is refused")
    expect("float64" in refusal(np.zeros(3)), "another element type is refused")
    part.flags.writeable = False
    expect("read-only" in refusal(part), "a read-only array is not written")
    counted = np.arange(12, dtype=np.float32)
    check_read_only("NumPy's array", counted, counted.ctypes.data)


def with_torch():
    import numpy as np
    import torch

    counted = torch.arange(12.0).reshape(3, 4)
    busy, handed = torch.cuda.Stream(), torch.cuda.Stream()
    # Loading a kernel may wait for the device, which would hide a missing wait below.
    torch.arange(20.0, device="cuda").add_(1).clone().cpu()
    torch.cuda._sleep(1)

    for stream, legacy in ((torch.cuda.default_stream(), False), (busy, False), (busy, True)):
        with torch.cuda.stream(stream):
            ours = Array(rust.count(b"cuda:0", b"device", UNALIGNED), CUDA, legacy)
            theirs = torch.from_dlpack(ours)
            expect(theirs.is_cuda and theirs.data_ptr() == ours.address, "PyTorch sees memhal's address")
            expect(torch.equal(theirs.cpu(), counted), "PyTorch waits for memhal's copy")

            base = torch.arange(20.0, device="cuda")
            torch.cuda._sleep(200_000_000)
            part = base.add_(1)[7:19].reshape(4, 3)
            ours = reverse(part, legacy, stream=handed.cuda_stream)
            back = torch.from_dlpack(ours)
            expect(part.data_ptr() == ours.address == back.data_ptr(), "a round trip keeps the address")
            expected = [*range(1, 8), *range(19, 7, -1), 20]
            expect(base.tolist() == expected, "each side waits for the other")
            expect("contiguous" in refusal(part.T, stream=1), "a transposed tensor is refused")

            storage = weakref.ref(base.untyped_storage())
            del base, part
            expect(storage() is not None, "memhal holds the tensor")
            del back
            rust.trim()
            expect(storage() is None, "its deleter ran")

    for kind, device_type in ((b"pinned", CUDA_HOST), (b"managed", CUDA_MANAGED)):
        ours = Array(rust.count(b"cuda:0", kind, UNALIGNED), device_type)
        theirs = np.from_dlpack(ours)
        expect(theirs.ctypes.data == ours.address, f"NumPy sees the address of {kind.decode()} memory")
        expect(np.array_equal(theirs, counted), "and its values")
        back = np.from_dlpack(reverse(theirs))
        expect(back.ctypes.data == ours.address and back[0, 0] == 11, "and gives it back in place")

    on_gpu = counted.cuda()
    check_read_only("PyTorch's tensor", on_gpu, on_gpu.data_ptr(), stream=1)
    survey("NumPy", np.from_dlpack, lambda array: array.ctypes.data, {CPU, CUDA_HOST, CUDA_MANAGED}, UNALIGNED)
    survey("PyTorch", torch.from_dlpack, torch.Tensor.data_ptr, {CPU, CUDA}, UNALIGNED)


def with_cupy():
    import cupy

    survey("CuPy", cupy.from_dlpack, lambda array: array.data.ptr, {CUDA}, UNALIGNED)
    counted = cupy.arange(12, dtype=cupy.float32)
    check_read_only("CuPy's array", counted, counted.data.ptr, stream=1)
    back = cupy.from_dlpack(reverse(counted, stream=1))
    expect(back.data.ptr == counted.data.ptr and counted[0] == 11, "a round trip keeps the address")


def with_jax():
    import jax

    survey("JAX", jax.dlpack.from_dlpack, lambda array: array.unsafe_buffer_pointer(), {CPU, CUDA})
    for platform, stream in (("gpu", 1), ("cpu", None)):
        counted = jax.numpy.arange(12.0, device=jax.devices(platform)[0])
        check_read_only(f"JAX's {platform} array", counted, counted.unsafe_buffer_pointer(), stream)
    survey("JAX", jax.dlpack.from_dlpack, lambda array: array.unsafe_buffer_pointer(), set(), UNALIGNED)


for library in sys.argv[2:]:
    {"numpy": with_numpy, "torch": with_torch, "cupy": with_cupy, "jax": with_jax}[library]()
if failures:
    sys.exit(f"{len(failures)} checks failed")
