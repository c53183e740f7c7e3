"""Deep pictures keep their tones, and the others that cannot are refused."""

import numpy as np
import pytest
from PIL import Image

from hf_w8a8.compat import pictures

RAMP = np.tile(np.arange(256), (2, 1))


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ((RAMP * 257).astype(np.uint16), "a.png"),
        ((RAMP * 257).astype(np.uint16), "a.pgm"),
        ((RAMP * 257).astype(np.uint16), "a.tiff"),
        (RAMP.astype(np.int32), "a.tiff"),
        ((RAMP * 257).astype(np.int32), "a.tiff"),
        ((RAMP * 2**23).astype(np.int32), "a.tiff"),
        ((RAMP / 255).astype(np.float32), "a.tiff"),
        (RAMP.astype(np.float32), "a.tiff"),
    ],
)
def test_a_ramp_stays_a_ramp(values, name, tmp_path):
    (image := Image.fromarray(values)).save(tmp_path / name)
    for source in (image, tmp_path / name):
        assert (np.asarray(pictures.opened(source)) == RAMP[..., None]).all()


@pytest.mark.parametrize(
    "values",
    [
        RAMP.astype(np.uint16),
        (RAMP - 9).astype(np.int32),
        *(each.astype(np.float32) for each in (RAMP * 9, RAMP / 99, RAMP * np.nan)),
    ],
)
def test_an_unclear_range_is_named(values):
    with pytest.raises(ValueError, match="unclear which value is white"):
        pictures.opened(Image.fromarray(values))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12000, 50000])
def test_a_huge_one_is_refused_by_its_header(side, tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 %d %d 255\n" % (side, side))
    with pytest.raises(ValueError, match="more than 134,217,728 pixels"):
        pictures.opened(tmp_path / "huge.pgm")
