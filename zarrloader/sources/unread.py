"""A table of the formats that we recognise but do not read, so that an error can name the format and give advice."""

from __future__ import annotations

import re
from typing import NamedTuple

import google_crc32c

from zarrloader.sources.packing.layers import without_compression
from zarrloader.sources.raw import RAW_ADVICE, RAW_EXTENSIONS


class UnreadFormat(NamedTuple):
    """A format that is not read, how it is recognised, and what the user can do about it."""

    #: Completes the sentence "it is ...".
    name: str
    advice: str
    extensions: tuple[str, ...] = ()
    #: A regular expression for a file's first bytes.
    signature: bytes | None = None
    #: Whether bare numbers could begin like this by chance. With ``--raw``, the signature is then ignored.
    weak: bool = False

    @property
    def cause(self) -> str:
        return f"it is {self.name}, which zarrloader does not read. {self.advice}"


def _via(loader: str) -> str:
    return f"Load it with {loader}, and give the arrays to zl.write"


_UNPACK = "Unpack it first"
TORCH = UnreadFormat(
    "a PyTorch checkpoint",
    _via("torch.load(path, weights_only=True)"),
    (".pt", ".pth", ".ckpt"),
    rb"\x80\x02\x8a\x0al\xfc\x9cF",
)
PICKLE = UnreadFormat(
    "a Python pickle",
    "Loading one can run any code. If you trust it, load it yourself and give the arrays to zl.write",
    (".pkl", ".pickle", ".joblib", ".p"),
    rb"\x80[\x02\x03][c\]}(X]|\x80[\x04\x05]\x95.{4}\0{4}|\([dl]p[01]\n|c(numpy|copy_reg)[\w.]*\n",
    weak=True,
)
JSON = UnreadFormat("JSON that does not have an object on each line", _via("pandas.read_json"), (".json",))
MATRIX_MARKET = UnreadFormat(
    "a Matrix Market file without 10x's barcodes.tsv and features.tsv (or genes.tsv) beside it",
    "Put those there, or load it with scipy.io.mmread and save it with scipy.sparse.save_npz",
    (".mtx",),
    rb"%%MatrixMarket",
)
_IDX = UnreadFormat(
    "an IDX file, as MNIST has them",
    _via("idx2numpy.convert_from_file"),
    ("-ubyte", ".idx"),
    rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x04]",
    weak=True,
)

#: Signatures are tried in this order, and then extensions.
_KNOWN = (
    UnreadFormat("a Git LFS pointer and not the data", "Run `git lfs pull`", (), rb"version https://git-lfs"),
    UnreadFormat("a web page and not the data", "Download the file again", (), rb"\s*<(?i:!doctype html|html)"),
    UnreadFormat("HDF4", "Convert it with `h4toh5`", (".h4", ".hdf4"), rb"\x0e\x03\x13\x01"),
    UnreadFormat(
        "half of a .hdr and .img pair, as NIfTI and Analyze have them",
        "Join each pair, as in nibabel.save(nibabel.load('a.img'), 'a.nii.gz'), or give the arrays to zl.write",
        (".hdr", ".img"),
        rb".{344}ni1\0|.{4}ni2\0\r\n",
    ),
    UnreadFormat("a DICOM image", _via("pydicom.dcmread(path).pixel_array"), (".dcm", ".dicom"), rb".{128}DICM"),
    UnreadFormat("an NRRD or MetaImage volume", _via("SimpleITK"), (".nrrd", ".mha", ".mhd"), rb"NRRD000|ObjectType ="),
    UnreadFormat("an MRC volume", _via("mrcfile.read"), (".mrc", ".mrcs"), rb".{208}MAP "),
    UnreadFormat("a safetensors file", _via("safetensors.numpy.load_file"), (".safetensors",), rb'.{4}\0{4}\{\s*"'),
    TORCH,
    PICKLE,
    UnreadFormat("an SQLite database", _via("pandas.read_sql"), (".sqlite", ".db"), rb"SQLite format 3"),
    UnreadFormat("an LMDB database", _via("the lmdb package"), (".mdb", ".lmdb"), rb".{16}\xde\xc0\xef\xbe"),
    UnreadFormat(
        "an R data file", _via("pyreadr.read_r"), (".rds", ".rdata", ".rda"), rb"RD[XA][23]\n|X\n\0\0\0[\x02\x03]"
    ),
    UnreadFormat("a FITS file", _via("astropy.io.fits.getdata"), (".fits", ".fit", ".fts"), rb"SIMPLE  ="),
    UnreadFormat(
        "a GRIB file",
        "Convert it with xarray.open_dataset(path, engine='cfgrib').to_netcdf(...)",
        (".grib", ".grib2", ".grb", ".grb2"),
        rb"GRIB",
    ),
    UnreadFormat("an EEG or MEG recording", _via("mne.io.read_raw"), (".fif", ".vhdr", ".gdf")),
    UnreadFormat("a ROOT file", _via("uproot.open"), (".root",), rb"root\0"),
    UnreadFormat(
        "a HEIC or AVIF image", "Convert it to JPEG or PNG", (".heic", ".heif", ".avif"), rb".{4}ftyp(hei|avif|mif1)"
    ),
    UnreadFormat("AAC or WMA audio", "Convert it to FLAC or WAV", (".m4a", ".aac", ".wma"), rb".{4}ftypM4A"),
    UnreadFormat(
        "a video",
        _via("imageio.v3.imread"),
        (".mp4", ".avi", ".mov", ".mkv", ".webm"),
        rb".{4}ftyp|RIFF.{4}AVI |\x1aE\xdf\xa3",
    ),
    UnreadFormat("a 7z or RAR archive", _UNPACK, (".7z", ".rar"), rb"7z\xbc\xaf|Rar!"),
    UnreadFormat("a file compressed with Zstandard or LZ4", _UNPACK, (".zst", ".lz4"), rb'\(\xb5/\xfd|\x04"M\x18'),
    UnreadFormat("a tar archive under another name", "Let its name end in .tar or .tar.gz", (), rb".{257}ustar"),
    UnreadFormat(
        "a compressed file under another name, or one that is compressed twice",
        "Let its name end in .gz, .bz2 or .xz, or unpack it first",
        (),
        rb"\x1f\x8b\x08|BZh[1-9]1AY|\xfd7zXZ",
        weak=True,
    ),
    UnreadFormat("an ARFF file", _via("scipy.io.arff.loadarff"), (".arff",), rb"\s*+(%[^\n]*+\s++)*+@(?i:relation)\s"),
    UnreadFormat(
        "a file of sktime", _via("sktime.datasets"), (), rb"\s*+([#%][^\n]*+\s++)*+@(?i:problemname|relation)\s"
    ),
    UnreadFormat(
        "a LIBSVM file",
        _via("sklearn.datasets.load_svmlight_file"),
        (".libsvm", ".svm", ".svmlight"),
        rb"(#[^\n]*+\n)*+[-+.,\deE]++( qid:\d+)?( +\d+:[-+.\deE]+){2}",
    ),
    MATRIX_MARKET,
    _IDX,
    JSON,
)
_TFRECORD = UnreadFormat("a TFRecord file", _via("tf.data.TFRecordDataset"), (".tfrecord", ".tfrecords", ".tfrec"))

#: Advice for files that can be read, but that are not looked for in a folder.
_ON_REQUEST = {
    (".set",): "EEGLAB files are read when a glob such as '*.set' names them",
    (".xlsx", ".xls", ".ods"): "A spreadsheet is read when it is named. A table of labels goes in --labels",
    RAW_EXTENSIONS: f"If they are numbers without a header, {RAW_ADVICE}",
}

#: A TFRecord file begins with an 8-byte length and the crc32c of those bytes, which is rotated and offset.
_LENGTH_BYTES, _CRC_BYTES = 8, 4
_CRC_ROTATION, _CRC_OFFSET = 15, 0xA282EAD8
#: TensorFlow's shards are called train.tfrecord-00001-of-00016.
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+$")


def by_signature(head: bytes) -> UnreadFormat | None:
    if _is_tfrecord(head):
        return _TFRECORD
    return next((known for known in _KNOWN if known.signature and re.match(known.signature, head, re.DOTALL)), None)


def by_name(path: str) -> UnreadFormat | None:
    name = _SHARD_NUMBER.sub("", without_compression(path.lower()))
    return _BY_EXTENSION.get(name[name.rfind(".") :]) or (_IDX if name.endswith(_IDX.extensions) else None)


def how_to_ask_for(path: str) -> str | None:
    """Advice on having a file read that the search of a folder passes over, or None if there is none."""
    name = without_compression(path.lower())
    return next((advice for endings, advice in _ON_REQUEST.items() if name.endswith(endings)), None)


_BY_EXTENSION = {extension: known for known in (*_KNOWN, _TFRECORD) for extension in known.extensions}


def _is_tfrecord(head: bytes) -> bool:
    crc = google_crc32c.value(head[:_LENGTH_BYTES])
    rotated = crc >> _CRC_ROTATION | crc << (32 - _CRC_ROTATION)
    masked = (rotated + _CRC_OFFSET) % 2**32
    return head[_LENGTH_BYTES : _LENGTH_BYTES + _CRC_BYTES] == masked.to_bytes(_CRC_BYTES, "little")
