"""Tell a file's format from its content, and read its header."""

from __future__ import annotations

from contextlib import closing

from zarrloader.sources import mat4, mat5, npy, npz
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.protocol import HDF5_SIGNATURE, MOST_VARIABLES, Contents, Skipped
from zarrloader.sources.values import unusable

#: Only these are looked at in a folder. A file that is named outright may be called anything.
_EXTENSIONS = (".npy", ".npz", ".mat", ".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".loom", ".nc", ".nc4", ".netcdf")
_OTHERS = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the data. Run `git lfs pull`",
    b"CDF\x01": "it is classic NetCDF. Convert it with `nccopy -k nc4`",
    b"CDF\x02": "it is classic NetCDF. Convert it with `nccopy -k nc4`",
    b"\x1f\x8b": "it is compressed with gzip. Unpack it first",
    b"\x80": "it looks like a Python pickle, which is never loaded. Save the arrays with numpy.save",
}


def extensions() -> tuple[str, ...]:
    return _EXTENSIONS


def read_contents(source: Source) -> Contents:
    with closing(OpenSource(source)) as file, file.explained():
        contents = _inspect(file)
        if len(contents.variables) > MOST_VARIABLES:
            raise file.damaged(f"it holds more than the limit of {MOST_VARIABLES:,} variables")
    reasons = [unusable(variable.data.dtype) for variable in contents.variables]
    contents.skipped += [Skipped(v.name, reason) for v, reason in zip(contents.variables, reasons) if reason]
    contents.variables = [v for v, reason in zip(contents.variables, reasons) if not reason]
    return contents


def _inspect(file: OpenSource) -> Contents:
    head = file.bytes(0, min(file.size, 4104))
    if not head:
        raise file.damaged("it is empty")
    if head.startswith(npy.MAGIC):
        return npy.inspect(file)
    if head.startswith(npz.MAGICS):
        return npz.inspect(file)
    if mat5.byte_order(head) and head[512:520] != HDF5_SIGNATURE:
        return mat5.inspect(file)
    if any(head[at : at + 8] == HDF5_SIGNATURE for at in (0, 512, 1024, 2048, 4096)):
        return _inspect_hdf5(file, head.startswith(b"MATLAB"))
    if mat4.parse_header(head):
        return mat4.inspect(file)
    unknown = "it is truncated, or not a NumPy, MATLAB, HDF5, NetCDF4, loom or h5ad file"
    raise file.damaged(next((cause for start, cause in _OTHERS.items() if head.startswith(start)), unknown))


def _inspect_hdf5(file: OpenSource, from_matlab: bool) -> Contents:
    # Imported here because loading h5py is slow, and NumPy files do not need it.
    from zarrloader.sources import h5ad, hdf5, loom, mat73, tenx

    names = hdf5.check_links(file)
    if from_matlab:
        return mat73.inspect(file, names)
    tree = hdf5.Tree(file)
    if any(tree.attribute(name, "MATLAB_class") for name in tree.names("/")[:4]):
        return mat73.inspect(file, names)
    if loom.recognises(names):
        return loom.inspect(tree)
    if h5ad.recognises(names) and (tree.is_group("obs") or tree.root["obs"].dtype.names):
        return h5ad.inspect(tree)
    if groups := tenx.matrices(tree):
        return tenx.inspect(tree, groups)
    return hdf5.inspect(tree)
