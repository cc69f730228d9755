"""Knows which reader a slide needs, and which files it consists of."""

from pathlib import Path

from datamodules.errors import UnusableSlide, UserError
from datamodules.slides.reader import DICOM_SUFFIX, OPENSLIDE_SUFFIXES, PICTURE_SUFFIXES, Reader, blaming


def open_slide(path: Path) -> Reader:
    require_file(path)
    reader_class = _reader_class(path)
    with blaming(path):
        reader = reader_class(path)
    try:
        reader.check_limits()
    except UnusableSlide:
        reader.close()
        raise
    return reader


def require_file(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise UnusableSlide(f"{path.name} is a link to {path.readlink()}, which does not exist")


def _reader_class(path: Path) -> type[Reader]:
    """Each is imported when it is needed, since their libraries are slow to load or optional."""
    suffix = DICOM_SUFFIX if path.is_dir() else path.suffix.lower()
    try:
        if suffix == DICOM_SUFFIX:
            from datamodules.slides.dicom import DicomReader

            return DicomReader
        if suffix in OPENSLIDE_SUFFIXES:
            from datamodules.slides.vendors import OpenSlideReader

            return OpenSlideReader
    except ImportError as error:
        raise UserError(
            f"{path} is a {OPENSLIDE_SUFFIXES.get(suffix, 'DICOM')} slide, which needs the openslide extra. In the "
            "clone, run: pip install '.[openslide]'"
        ) from error
    if suffix in PICTURE_SUFFIXES:
        from datamodules.slides.plain import PictureReader

        return PictureReader
    from datamodules.slides.tiff import TiffReader

    return TiffReader


def files_of(slide: Path) -> list[Path]:
    """Every file that holds a part of the slide."""
    if slide.is_dir():
        return sorted(file for file in slide.glob("[!.]*") if file.suffix.lower() == DICOM_SUFFIX)
    if slide.suffix.lower() == ".mrxs":
        return [slide, *sorted(file for file in slide.with_suffix("").glob("*") if file.suffix in (".dat", ".ini"))]
    return [slide]
