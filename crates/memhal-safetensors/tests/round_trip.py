"""Checks `memhal load` against Python's safetensors: python3 round_trip.py MEMHAL [FILE ...]

Each file, and one that Python writes, is loaded onto the best device and saved again.
"""
import json
import pathlib
import subprocess
import sys
import tempfile

import ml_dtypes
import numpy
import safetensors
import safetensors.numpy


def contents(path):
    tensors = safetensors.deserialize(path.read_bytes())
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata(), {name: (it["dtype"], it["shape"], it["data"]) for name, it in tensors}


def check(memhal, original, saved):
    report = json.loads(subprocess.check_output([memhal, "load", original, "--save", saved, "--json"]))
    metadata, tensors = contents(original)
    assert (metadata, tensors) == contents(saved), f"{original} came back changed"
    assert report["tensors"] == len(tensors), report
    assert report["bytes"] == sum(len(data) for _, _, data in tensors.values()), report
    print(f"{original.name}: {len(tensors)} tensors came back equal from {report['device']}")


def main(memhal, *files):
    types = [bool, "i1", "u2", "i8", "f2", "f4", "c8", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
    values = numpy.random.default_rng(0).uniform(0, 100, (301, 4099))
    tensors = {numpy.dtype(it).name: values.astype(it) for it in types}
    tensors |= {"scalar": numpy.array(1.5), "empty": numpy.zeros((2, 0), "f4"), "größe": numpy.ones(3, "u1")}
    with tempfile.TemporaryDirectory() as folder:
        written = pathlib.Path(folder, "written.safetensors")
        safetensors.numpy.save_file(tensors, written, metadata={"format": "np"})
        for original in [written, *map(pathlib.Path, files)]:
            check(memhal, original, pathlib.Path(folder, "saved.safetensors"))


main(*sys.argv[1:])
