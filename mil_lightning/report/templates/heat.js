// One of a slide's heatmaps: its picture, its legend, and the value at a point.
const BARE = "#f2f3f5";

function unpack(text, Type) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < binary.length; at++) bytes[at] = binary.charCodeAt(at);
  return new Type(bytes.buffer);
}

class Heat {
  constructor(view, map) {
    Object.assign(this, map, { raster: view.raster, colours: unpack(data.colours[map.kind], Uint32Array) });
    this.values = unpack(map.values, Float32Array);
    this.levels = unpack(map.levels, Uint8Array);
    const { width, height, span } = view.raster;
    this.patchAtPixel = new Int32Array(width * height).fill(-1);
    unpack(view.raster.cells, Uint32Array).forEach((cell, patch) => {
      for (let down = 0; down < span; down++) this.patchAtPixel.fill(patch, cell + down * width, cell + down * width + span);
    });
  }

  describe(value) {
    if (this.kind === "evidence") return `${value < 0 ? "" : "+"}${value.toFixed(2)}`;
    return this.kind === "attention" ? `${value.toFixed(2)}×` : value.toFixed(3);
  }

  // The values between which patches are hidden.
  hiddenAt(threshold) {
    const [low, high] = this.hidden[Math.round(threshold * (this.hidden.length - 1))];
    return threshold > 0 ? [low ?? -Infinity, high] : [0, 0];
  }

  describeThreshold(threshold) {
    const [low, high] = this.hiddenAt(threshold);
    if (!threshold) return "";
    return `; shown from ${this.describe(high)}${low > -Infinity ? ` up and from ${this.describe(low)} down` : ""}`;
  }

  picture(threshold) {
    const [low, high] = this.hiddenAt(threshold);
    const isShown = (patch) => patch >= 0 && !(low < this.values[patch] && this.values[patch] < high);
    const pixels = Uint32Array.from(this.patchAtPixel, (patch) => (isShown(patch) ? this.colours[this.levels[patch]] : 0));
    return asCanvas(pixels, this.raster.width);
  }

  // The colours lie on pink as they do on tissue, or on the bare map where the slide has no picture.
  drawLegend(canvas, threshold, opacity, onTissue) {
    const strength = (level) => (this.kind === "evidence" ? Math.abs(level / 127.5 - 1) : level / 255);
    const context = canvas.getContext("2d");
    context.globalAlpha = 1;
    context.fillStyle = onTissue ? `rgb(${data.tissuePink})` : BARE;
    context.fillRect(0, 0, 256, 1);
    context.globalAlpha = opacity;
    context.drawImage(asCanvas(this.colours.map((colour, level) => (strength(level) < threshold ? 0 : colour)), 256), 0, 0);
  }

  valueAt(x, y) {
    const { box: [left, top, boxWidth], width, height } = this.raster;
    const [column, row] = [x - left, y - top].map((offset) => Math.floor((offset * width) / boxWidth));
    const isInside = column >= 0 && column < width && row >= 0 && row < height;
    return isInside ? this.values[this.patchAtPixel[row * width + column]] : undefined;
  }
}

function asCanvas(pixels, width) {
  const canvas = element("canvas", { width, height: pixels.length / width });
  canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(pixels.buffer), width), 0, 0);
  return canvas;
}
