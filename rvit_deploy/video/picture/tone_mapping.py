"""Tone-maps HDR (PQ and HLG) to SDR, with the result of this chain of the ffmpeg program's:

    zscale=t=linear:npl=100,format=gbrpf32le,zscale=p=bt709,tonemap=hable:desat=0,zscale=t=bt709

PyAV's FFmpeg has no zscale. Light is in units of SDR's white, 100 nits.
"""

import struct
from functools import cache

import numpy as np
from av import VideoFrame

from rvit_deploy.utils import Array, Floats, Pixels

# Values of FFmpeg's AVColorTransferCharacteristic.
_PQ, _HLG = 16, 18
HDR_TRANSFERS = (_PQ, _HLG)
USUAL_PEAK = 10.0

# Linear RGB to BT.709's, by AVColorPrimaries. HDR that names none of these is BT.2020.
_FROM_BT2020 = ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187))
_FROM_P3 = ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0983))
_TO_BT709 = {1: ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0)), 11: _FROM_P3, 12: _FROM_P3}


def stated_peak(frame: VideoFrame) -> float | None:
    """The brightest light in the video, or else that of its mastering display, if this frame says."""
    side_data = frame.side_data
    if (level := side_data.get("CONTENT_LIGHT_LEVEL")) and (nits := struct.unpack_from("I", bytes(level))[0]):
        return max(1.0, float(nits) / 100)
    if display := side_data.get("MASTERING_DISPLAY_METADATA"):
        # AVMasteringDisplayMetadata has nine fractions before its maximum luminance, and two flags after.
        numerator, denominator, _, has_luminance = struct.unpack_from("4i", bytes(display), 72)
        if has_luminance and numerator > 0 and denominator > 0:
            return max(1.0, float(numerator) / denominator / 100)
    return None


def tone_map(signal: Array, *, transfer: int, primaries: int, peak: float) -> Pixels:
    """[H, W, 3] 16-bit HDR RGB as 8-bit BT.709."""
    matrix = np.array(_TO_BT709.get(primaries, _FROM_BT2020), np.float32)
    planes = _light_of_levels(transfer).take(np.moveaxis(signal, 2, 0))
    # einsum, because a matrix product would wake BLAS's threads for every frame.
    light = np.einsum("ij,jhw->ihw", matrix, planes).clip(0)
    # One gain for all three colours keeps the hue.
    brightest = np.maximum(light.max(axis=0), 1e-6)
    light *= _hable(brightest) / (brightest * _hable(np.array(peak, np.float32)))
    levels = np.rint(255 * light.clip(0, 1) ** (1 / 2.4))
    return np.moveaxis(np.asarray(levels, np.uint8), 0, 2)


def _hable(light: Floats) -> Floats:
    """John Hable's filmic curve."""
    curve = (light * (0.15 * light + 0.05) + 0.004) / (light * (0.15 * light + 0.5) + 0.06) - 0.02 / 0.3
    return np.asarray(curve, np.float32)


@cache
def _light_of_levels(transfer: int) -> Floats:
    """The transfer functions of ITU-R BT.2100, with HLG on a display of 1,000 nits."""
    signal = np.linspace(0, 1, 1 << 16)
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        light = 100 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
    else:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = 10 * np.where(signal <= 0.5, signal**2 / 3, upper) ** 1.2
    return np.asarray(light, np.float32)
