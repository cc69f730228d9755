"""Cuts patches out of a slide, decoding each stored tile once."""

from collections.abc import Callable, Iterator
from typing import Any

import cv2
import numpy as np

from datamodules.slides.reader import Reader

Colour = tuple[int, int, int]
Tile = tuple[int, int]
Map = Callable[..., Iterator[Any]]


def read_patches(
    reader: Reader,
    coords: np.ndarray,
    extent: int,
    size: int,
    fill: Colour = (255, 255, 255),
    batch_size: int = 64,
    parallel_map: Map = map,
) -> Iterator[np.ndarray]:
    """Yields batches of `size` × `size` RGB patches, in the order of `coords`.

    A tile is kept from the first patch that needs it until the last. For coordinates in row order that is about one
    row of tiles, whatever the slide's height.

    Args:
        reader: The open slide.
        coords: Level-0 (x, y) of each patch's top-left corner.
        extent: A patch's side in level-0 pixels.
        size: A patch's side as returned.
        fill: The colour beyond the slide's edge and where it stores nothing.
        batch_size: Patches per batch.
        parallel_map: A thread pool's `map`, to decode and copy on several cores.
    """
    index = reader.level_for(extent / size)
    level = reader.levels[index]
    side = max(1, round(extent / level.downsample))
    tile_width, tile_height = level.tile_width, level.tile_height
    corners = np.rint(coords / level.downsample).astype(np.int64)
    first = np.maximum(corners, 0) // (tile_width, tile_height)
    last = (np.minimum(corners + side, (level.width, level.height)) - 1) // (tile_width, tile_height)
    spans = np.hstack([first, last + 1])

    def tiles_of(patch: int) -> list[Tile]:
        left, top, right, bottom = spans[patch].tolist()
        return [(column, row) for row in range(top, bottom) for column in range(left, right)]

    def decode(tile: Tile) -> np.ndarray | None:
        pixels = reader.tile(index, *tile)
        if pixels is None:
            return None
        pixels = pixels[: level.height - tile[1] * tile_height, : level.width - tile[0] * tile_width]
        return pixels if pixels.shape[2] == 3 else _over(pixels, fill)

    def assemble(patch: int, out: np.ndarray) -> None:
        x, y = corners[patch].tolist()
        pieces, covered = [], 0
        for column, row in tiles_of(patch):
            if (pixels := decoded[column, row]) is not None:
                left, top = column * tile_width - x, row * tile_height - y
                piece = pixels[max(-top, 0) : side - top, max(-left, 0) : side - left]
                pieces.append((max(left, 0), max(top, 0), piece))
                covered += piece.shape[0] * piece.shape[1]
        canvas = out if side == size else np.empty((side, side, 3), np.uint8)
        if covered < side * side:
            canvas[:] = np.tile(np.array(fill, np.uint8), (side, 1))
        for left, top, piece in pieces:
            canvas[top : top + piece.shape[0], left : left + piece.shape[1]] = piece
        if side != size:
            cv2.resize(canvas, (size, size), out, interpolation=cv2.INTER_AREA if side > size else cv2.INTER_LINEAR)

    last_use = {tile: patch for patch in range(len(coords)) for tile in tiles_of(patch)}
    decoded: dict[Tile, np.ndarray | None] = {}
    # Alone, a patch is copied while its tiles are in the CPU's cache. A pool needs more work at a time.
    at_once = 1 if parallel_map is map else batch_size
    for start in range(0, len(coords), batch_size):
        batch = np.empty((min(batch_size, len(coords) - start), size, size, 3), np.uint8)
        for offset in range(0, len(batch), at_once):
            outs = batch[offset : offset + at_once]
            patches = range(start + offset, start + offset + len(outs))
            needed = dict.fromkeys(tile for patch in patches for tile in tiles_of(patch))
            new = [tile for tile in needed if tile not in decoded]
            decoded.update(zip(new, parallel_map(decode, new), strict=True))
            list(parallel_map(assemble, patches, outs))
            for tile in needed:
                if last_use[tile] < patches.stop:
                    del decoded[tile]
        yield batch


def _over(rgba: np.ndarray, fill: Colour) -> np.ndarray:
    if rgba[..., 3].min() == 255:
        return np.asarray(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB))
    alpha = rgba[..., 3:].astype(np.uint16)
    return ((rgba[..., :3] * alpha + np.array(fill, np.uint16) * (255 - alpha)) // 255).astype(np.uint8)


def read_thumbnail(reader: Reader, downsample: float, parallel_map: Map = map) -> tuple[np.ndarray, float]:
    """The slide at about `downsample`, and the exact factor. It is built in blocks, and black where nothing is."""
    level = reader.levels[reader.level_for(downsample)]
    shrink = max(1, int(downsample / level.downsample))
    side = -(-512 // shrink)
    extent = round(side * shrink * level.downsample)
    width, height = (-(-length * side // extent) for length in reader.size)
    cells = np.array([(x, y) for y in range(0, height, side) for x in range(0, width, side)])
    thumbnail = np.empty((height, width, 3), np.uint8)
    batches = read_patches(reader, cells // side * extent, extent, side, (0, 0, 0), 16, parallel_map)
    for (x, y), block in zip(cells, (block for batch in batches for block in batch), strict=True):
        thumbnail[y : y + side, x : x + side] = block[: height - y, : width - x]
    return thumbnail, extent / side
