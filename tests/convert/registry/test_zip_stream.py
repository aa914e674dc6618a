import io
import random
import zipfile

import pytest

from durax.convert.registry import zip_stream


@pytest.mark.parametrize("request_bytes", [1, 100, -1])
def test_the_stream_is_a_zip_of_its_stated_length(request_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(zip_stream, "_PIECE_BYTES", 64)
    files = {"empty": b"", "d/é": random.Random(0).randbytes(1000), "d/exact": bytes(range(128))}
    (tmp_path / "d").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    stream = zip_stream.ZipStream(str(tmp_path), {name: len(files[name]) for name in files})
    length = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    whole = b"".join(iter(lambda: stream.read(request_bytes), b""))
    assert len(whole) == length == stream.tell()
    with zipfile.ZipFile(io.BytesIO(whole)) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == files

    stream.seek(0)
    with pytest.raises(io.UnsupportedOperation):
        stream.read(1)
