"""The pictures that users pass, as 8-bit RGB."""

from typing import Any

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 2**27  # half a GiB once it is decoded
WHITE = (255, 255, 255)
_DARKEST_PEAK = 8  # of 255. Below it, a deep picture most likely has another range than its type's


def opened(source: Any) -> Image.Image:
    """The picture as a viewer shows it: upright, and on white where it is transparent."""
    name = getattr(source, "filename", "") if isinstance(source, Image.Image) else source
    too_large = f"The image {name} has more than {MAX_PIXELS:,} pixels. Scale it down."
    try:
        if isinstance(source, Image.Image):
            return _as_shown(source, too_large)
        with Image.open(source) as file:
            return _as_shown(file, too_large)
    except FileNotFoundError:
        raise
    except Image.DecompressionBombError:
        raise ValueError(too_large) from None
    except MemoryError:
        raise ValueError(f"The image {name} does not fit in the free memory. Scale it down.") from None
    except (OSError, SyntaxError) as error:
        raise ValueError(f"Cannot read the image {name}: {error}") from error


def _as_shown(source: Image.Image, too_large: str) -> Image.Image:
    if 0 in source.size:
        raise ValueError(f"The image is empty: {source.width} x {source.height} pixels.")
    if source.width * source.height > MAX_PIXELS:
        raise ValueError(too_large)
    image = ImageOps.exif_transpose(source)
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to 255
        image = _in_8_bits(np.asarray(image), is_16_bit=image.mode.startswith("I;16") or source.format == "PPM")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, WHITE), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _in_8_bits(values: np.ndarray, is_16_bit: bool) -> Image.Image:
    """Pillow does not tell the range of 32-bit pixels, so it is the smallest usual one that holds them."""
    low, high, is_float = float(values.min()), float(values.max()), values.dtype.kind == "f"
    ranges = (1.0, 255.0) if is_float else (2**16,) if is_16_bit else (2**8, 2**16, 2**31)
    slack = 0.02 if is_float else 0  # resampling overshoots
    full = next((each for each in ranges if -slack * each <= low and high < (1 + slack) * each), None)
    if full is None or (full > 1 and 0 < high < _DARKEST_PEAK * full / 256 and (is_float or full > 2**8)):
        raise ValueError(
            f"The image's pixels run from {low:g} to {high:g}, so it is unclear which value is white. "
            "Convert it to 8 bits."
        )
    levels = (values * (255 / full)).round().clip(0, 255) if is_float else values // (full // 256)
    return Image.fromarray(levels.astype(np.uint8))
