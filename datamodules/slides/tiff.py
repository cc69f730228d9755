"""TIFF slides: tiffslide knows the vendors' levels and metadata, and tifffile decodes single tiles."""

import threading
import warnings
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, RESUNIT
from tiffslide import TiffSlide

from datamodules.errors import UnusableSlide
from datamodules.slides.reader import Level, Reader, blaming, downsample_of

# Strips and NDPI's tiles are a few rows high. Stacked to this height, they are cheap to copy from.
_MIN_TILE_HEIGHT = 128
_JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG)
_JPEG_2000 = (COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.JPEG2000)
_END_OF_JPEG = b"\xff\xd9"
_CODESTREAM, _CHROMA_STEP = b"\xff\x4f\xff\x51", 46
_MICRONS = {"nm": 1e-3, "µm": 1.0, "um": 1.0, "mm": 1e3, "cm": 1e4}


class TiffReader(Reader):
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._file = path.open("rb", buffering=0)
        try:
            self._read_header()
        except BaseException:
            self.close()
            raise

    def _read_header(self) -> None:
        slide = TiffSlide(self._file, tifffile_options={"name": self.path.name})
        tiff = slide.ts_tifffile
        # A converted file may hold its label or overview first.
        number = max(range(len(tiff.series)), key=lambda number: tiff.series[number].size) if tiff.is_ome else 0
        series = tiff.series[number]
        self._pages: list[Any] = [level.keyframe for level in series.levels]
        self._check_pixels(self._pages[0])
        if series.axes not in ("YXS", "SYX"):
            raise UnusableSlide(f"{self.path.name} is a stack of images (axes {series.axes}), not one slide")
        properties = {} if tiff.is_ome else _properties(slide)
        self.stated_mpp = properties.get("tiffslide.mpp-x")
        if tiff.ome_metadata:
            scales = _ome_mpps(tiff.ome_metadata)
            self.stated_mpp = scales[number]
            if self.stated_mpp and scales.count(self.stated_mpp) > 1:
                raise UnusableSlide(f"{self.path.name} holds several scenes. Export each as a slide of its own")
        self.scanner = " ".join(str(properties.get(k) or "") for k in ("tiffslide.vendor", "aperio.ScanScope ID"))
        self.scanner = self.scanner.strip()
        self.levels = []
        full = self._pages[0].imagewidth, self._pages[0].imagelength
        for page in self._pages:
            size = page.imagewidth, page.imagelength
            downsample = downsample_of(size, full)
            if tiff.is_philips:  # its levels halve exactly, but keep some padding
                downsample = 2 ** round(np.log2(downsample))
            width, height = _segment_size(page)
            self.levels.append(Level(*size, downsample, width, height * -(-_MIN_TILE_HEIGHT // height)))
            if max(np.add(page.dataoffsets, page.databytecounts)) > tiff.filehandle.size:
                raise UnusableSlide(f"{self.path.name} is cut short: its tiles lie past the end of the file")
            page.init_decode()

    def _check_pixels(self, page: Any) -> None:
        decodes_to_rgb = page.photometric == PHOTOMETRIC.RGB or (
            page.photometric == PHOTOMETRIC.YCBCR and page.compression in (*_JPEG, *_JPEG_2000)
        )
        is_colour = page.samplesperpixel == 3 or page.extrasamples in (
            (EXTRASAMPLE.UNASSALPHA,),
            (EXTRASAMPLE.ASSOCALPHA,),
        )
        if not decodes_to_rgb or page.dtype != np.uint8 or not is_colour:
            raise UnusableSlide(
                f"{self.path.name} is not 8-bit RGB: it holds {page.samplesperpixel} channel(s) of "
                f"{page.bitspersample}-bit {PHOTOMETRIC(page.photometric).name}"
            )

    def tile(self, level: int, column: int, row: int) -> np.ndarray | None:
        page = self._pages[level]
        width, height = _segment_size(page)
        across, down = -(-page.imagewidth // width), -(-page.imagelength // height)
        stacked = self.levels[level].tile_height // height
        planes = 3 if page.planarconfig == PLANARCONFIG.SEPARATE else 1
        if stacked == planes == 1:
            return self._segment(page, row * across + column)
        segments = {
            (plane, part): self._segment(page, (plane * down + row * stacked + part) * across + column)
            for plane, part in np.ndindex(planes, min(stacked, down - row * stacked))
        }
        gaps = any(segment is None for segment in segments.values())
        tile = np.zeros((stacked * height, width, 4 if gaps else 3 if planes == 3 else page.samplesperpixel), np.uint8)
        for (plane, part), segment in segments.items():
            if segment is not None:
                target = tile[part * height : part * height + len(segment), : segment.shape[1]]
                target[..., 3:] = 255  # the gaps stay transparent
                target[..., plane : plane + segment.shape[2]] = segment
        return tile

    def _segment(self, page: Any, index: int) -> np.ndarray | None:
        with blaming(self.path):
            if not page.databytecounts[index] or not page.dataoffsets[index]:
                return None
            with self._lock:
                self._file.seek(page.dataoffsets[index])
                data = self._file.read(page.databytecounts[index])
            # libjpeg paints the rest of a cut-off tile grey instead of failing. NDPI's tiles have no end marker.
            if page.compression == COMPRESSION.JPEG and not page.jpegheader and data.rfind(_END_OF_JPEG) < 0:
                raise UnusableSlide(f"{self.path.name} cannot be decoded: JPEG tile {index} is cut short")
            pixels = page.decode(data, index, jpegtables=page.jpegtables, jpegheader=page.jpegheader)[0][0]
            if page.compression == COMPRESSION.APERIO_JP2000_YCBC and _stays_ycbcr(data):
                return np.asarray(Image.frombytes("YCbCr", pixels.shape[1::-1], pixels.tobytes()).convert("RGB"))
            return pixels

    def close(self) -> None:
        self._file.close()


def _properties(slide: TiffSlide) -> dict[str, Any]:
    series = slide.ts_tifffile.series[0]
    if series.axes != "YXS":  # tiffslide refuses colour planes that are stored apart
        page: Any = series.keyframe
        per_micron = page.resolutionunit != RESUNIT.NONE and page.get_resolution(RESUNIT.MICROMETER)[0]
        return {"tiffslide.mpp-x": 1 / per_micron} if per_micron else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "hamamatsu-format")
        return slide.properties


def _segment_size(page: Any) -> tuple[int, int]:
    return (page.tilewidth, page.tilelength) if page.is_tiled else (page.imagewidth, page.rowsperstrip)


def _stays_ycbcr(data: bytes) -> bool:
    """The JPEG 2000 decoder turns a bare codestream into RGB only if its header shows subsampled chroma."""
    return data.startswith(_CODESTREAM) and data[_CHROMA_STEP] == 1


def _ome_mpps(xml: str) -> list[float | None]:
    """One for each image."""
    scales = []
    for pixels in ElementTree.fromstring(xml).iterfind(".//{*}Pixels"):
        microns, size = _MICRONS.get(pixels.get("PhysicalSizeXUnit", "µm")), pixels.get("PhysicalSizeX")
        scales.append(float(size) * microns if size and microns else None)
    return scales
