"""A reader of stores that follows docs/format.md to the letter, and checks every digest. It uses none of zarrloader."""

import hashlib
import itertools
import json
import math
import struct
from pathlib import Path

import numpy as np
from google_crc32c import value as crc32c
from numcodecs import VLenUTF8, blosc
from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest


def hash_of(data):
    return hashlib.sha256(data).hexdigest()[:32]


def foreground(tile):
    return np.count_nonzero((tile != np.zeros((), tile.dtype)) & (tile == tile))


def corners(shape, tile):
    return list(itertools.product(*(range(0, size, edge) for size, edge in zip(shape, tile))))


def digest_of(values, shard_rows):
    """A shard's ``values``."""
    if values.dtype != object:
        return xxh3_128_hexdigest(values.tobytes())
    run = min(2048, shard_rows)
    padded = np.concatenate([values, np.full((-len(values) % run, *values.shape[1:]), "", object)])
    return xxh3_128_hexdigest(b"".join(bytes(VLenUTF8().encode(each)) for each in np.split(padded, len(padded) // run)))


class Reader:
    def __init__(self, folder):
        self.folder = Path(folder)
        key = json.loads((self.folder / "zarr.json").read_bytes())["attributes"]["zarrloader"]["catalogue"]
        document = (self.folder / key).read_bytes()
        assert key == f"_catalogue/{hash_of(document)}.json"
        self.catalogue = json.loads(document)
        self.fields = {field["name"]: field for field in self.catalogue["fields"]}
        self.arrays = {array["path"]: array for array in self.catalogue["arrays"]}
        self.statics = {each["name"]: each for each in self.catalogue.get("description", {}).get("statics", ())}

    def chunks(self, array, n, shape):
        """Read and check shards that have room for n chunks of this shape."""
        path = f"_editions/{array['edition']}/{array['path']}" if array.get("edition") else array["path"]
        counted = 4 * n if array.get("tile") else 0
        further_axes = len(array.get("tile") or array["shape"][1:])
        for number, (size, digest, _) in enumerate(array["shards"]):
            data = (self.folder / f"{path}/c/{number}{'/0' * further_axes}").read_bytes()
            start = len(data) - counted - 20 * n - 12
            assert (len(data), xxh3_64_hexdigest(data[start:])) == (size, digest)
            counts = np.frombuffer(data, "<u4", counted // 4, start)
            *checksums, k, of_lineage = struct.unpack_from(f"<{n + 2}I", data, start + counted)
            assert crc32c(data[start - 8 * k : start + counted]) == of_lineage
            index = data[-16 * n - 4 : -4]
            assert crc32c(index) == int.from_bytes(data[-4:], "little")
            for i, (offset, length) in enumerate(struct.iter_unpack("<QQ", index)):
                if offset == 2**64 - 1:
                    break
                body, checksum = data[offset : offset + length - 4], data[offset + length - 4 : offset + length]
                assert crc32c(body) == int.from_bytes(checksum, "little") == checksums[i]
                raw = body if array["codec"]["name"] == "none" else blosc.decompress(body)
                chunk = VLenUTF8().decode(raw) if array["dtype"] == "object" else np.frombuffer(raw, array["dtype"])
                assert not counted or counts[i] == foreground(chunk)
                yield chunk.reshape(shape)

    def tiled_rows(self, array):
        tile, ragged = array["tile"], array["ragged_tiles"]
        shapes = self.shapes(array["path"].split("/")[0]) if ragged else [array["shape"][1:]] * array["shape"][0]
        n = ragged["in_shard"] if ragged else array["shard_rows"] * len(corners(shapes[0], tile))
        tiles = list(self.chunks(array, n, tile))
        if ragged:
            assert len(tiles) == ragged["total"]
            digests = [digest_of(np.array(tiles[first : first + n]), n) for first in range(0, len(tiles), n)]
            assert digests == [values for _, _, values in array["shards"]]
        left = iter(tiles)
        for shape in shapes:
            row = np.zeros(np.add(shape, tile), array["dtype"])
            for corner in corners(shape, tile):
                row[*map(slice, corner, np.add(corner, tile))] = next(left)
            values = row[*map(slice, shape)]
            assert foreground(row) == foreground(values)
            yield values

    def array(self, path):
        """Read an array as it would be without tiles."""
        array = self.arrays[path]
        length, *others = array["shape"]
        if array.get("tile"):
            return np.concatenate([row.reshape(-1) for row in self.tiled_rows(array)]).reshape(array["shape"])
        chunks = self.chunks(array, array["shard_rows"] // array["chunk_rows"], [array["chunk_rows"], *others])
        return np.concatenate([np.zeros([0, *others], array["dtype"]), *chunks])[:length]

    def shapes(self, name):
        if f"{name}/shapes" in self.arrays:
            return self.array(f"{name}/shapes").tolist()
        return [[length, *self.fields[name]["shape"][1:]] for length in np.diff(self.array(f"{name}/offsets")).tolist()]

    def field(self, name):
        """An array of its rows, or a list if it is ragged. Files of images and sounds are not decoded."""
        field = self.fields[name]
        if field["layout"] == "ragged":
            rows = np.split(self.array(f"{name}/values"), self.array(f"{name}/offsets")[1:-1])
            return rows if field["kind"] in ("image", "audio") else list(map(np.reshape, rows, self.shapes(name)))
        if field["layout"] == "sparse":
            data, indices, indptr = (self.array(f"{name}/{part}") for part in ("data", "indices", "indptr"))
            rows = np.zeros([len(indptr) - 1, *field["shape"]], field["dtype"])
            rows[np.arange(len(rows)).repeat(np.diff(indptr)), indices] = data
            return rows
        values = self.array(name)
        if field["kind"] == "category":
            return np.append(self.array(f"_categories/{name}"), None)[values]
        if field["kind"] == "text":
            values[np.frompyfunc(lambda text: text == "\0", 1, 1)(values).astype(bool)] = None
        return values

    def static(self, name):
        static = self.statics[name]
        return self.array(name) if static["shape"] else np.array(json.loads(static["value"]), static["dtype"])

    def data_id(self):
        """Compute the data id from the decoded values."""
        fields = [[f["name"], f["shape"], f["layout"], f.get("decoding") or f["kind"]] for f in self.fields.values()]
        arrays, editions = [], []
        for path in sorted(self.arrays.keys() - self.statics.keys()):
            array, values = self.arrays[path], self.array(path)
            rows, ragged = array["shard_rows"], array.get("ragged_tiles")
            digests = [digest_of(values[i * rows :][:rows], rows) for i in range(math.ceil(len(values) / rows))]
            assert digests == (ragged["digests"] if ragged else [values for _, _, values in array["shards"]])
            arrays.append([path, array["shape"], array["dtype"], digests])
            editions += [[path, array["edition"]]] if array.get("edition") else []
        described = [fields, arrays, editions] if editions else [fields, arrays]
        return hash_of(json.dumps(described, separators=(",", ":")).encode())
