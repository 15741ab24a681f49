"""Converting HDR frames (ITU-R BT.2100 PQ and HLG) to the SDR that image encoders expect.

FFmpeg's own mapping compresses the whole range, which renders diffuse white as mid-gray. Here the
HDR reference white of ITU-R BT.2408 maps to SDR white, and only highlights are compressed.
"""

import numpy as np
from numpy.typing import NDArray

type _Pixels = NDArray[np.floating]

_PQ_TRANSFER, _HLG_TRANSFER = 16, 18  # transfer characteristics of ITU-T H.273
HDR_TRANSFERS = (_PQ_TRANSFER, _HLG_TRANSFER)
_BT709_PRIMARIES = 1
_REFERENCE_WHITE_NITS = 203
_KNEE_LUMINANCE = 0.75  # relative luminance above which highlights are compressed
_SDR_GAMMA = 2.4
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def tone_map_frame(rgb48: NDArray[np.uint16], transfer: int, primaries: int) -> NDArray[np.uint8]:
    """Return 8-bit BT.709 RGB for (height, width, 3) full-range 16-bit HDR RGB.

    Args:
        transfer, primaries: The frame's ITU-T H.273 code points.
    """
    signal = rgb48.astype(np.float32) / 65535
    nits = _decode_pq(signal) if transfer == _PQ_TRANSFER else _decode_hlg(signal)
    linear_rgb = nits / _REFERENCE_WHITE_NITS
    if primaries != _BT709_PRIMARIES:
        linear_rgb = np.maximum(linear_rgb @ _BT2020_TO_BT709.T, 0)
    # One gain for the three channels preserves the hue.
    channel_max = np.maximum(linear_rgb.max(axis=-1, keepdims=True), _KNEE_LUMINANCE)
    compressed_max = 1 - (1 - _KNEE_LUMINANCE) ** 2 / (channel_max + 1 - 2 * _KNEE_LUMINANCE)
    sdr_rgb = (linear_rgb * (compressed_max / channel_max)) ** (1 / _SDR_GAMMA)
    return np.asarray(np.rint(255 * sdr_rgb), np.uint8)


def _decode_pq(signal: _Pixels) -> _Pixels:
    """The PQ EOTF, in nits."""
    power = signal ** (1 / 78.84375)
    ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
    return np.asarray(10_000 * ratio ** (1 / 0.1593017578125))


def _decode_hlg(signal: _Pixels) -> _Pixels:
    """The HLG EOTF of a 1,000-nit display (system gamma 1.2), in nits."""
    highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene_light = np.where(signal <= 0.5, signal**2 / 3, highlights)
    return np.asarray(1000 * scene_light * (scene_light @ _BT2020_LUMA)[..., None] ** 0.2)
