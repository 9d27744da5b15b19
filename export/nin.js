// Run an exported ONNX file with onnxruntime-web, in a browser or in Node.js: node nin.js model.onnx IMAGE...
//
//   const model = await loadModel("model.onnx");
//   const { label, confidence, unfamiliarity } = await model.predict(file);
//
// The preprocessing follows image_rule.py, and the decision rule follows client_common.py.

const RUNTIME_CDN_URL = "https://cdn.jsdelivr.net/npm/onnxruntime-web@1.31.1/dist/ort.wasm.min.mjs";
const RUNTIME_LOCAL_PATH = "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";
const IS_NODE = globalThis.process?.versions?.node !== undefined;
const DEFAULT_RULE = { resize: "antialiased", fit: "stretch", upright: true, background: 255, levels: [0, 65535] };
const JPEG_OVERSAMPLING = 2;
const MAX_PIXEL_COUNT = 250_000_000;
const FLIP_X_ORIENTATIONS = [2, 3, 7, 8];
const FLIP_Y_ORIENTATIONS = [3, 4, 6, 7];
const TRANSPOSE_ORIENTATIONS = [5, 6, 7, 8];
const ORIENTATION_TAG = 0x0112;

// Loading a model

/** Return a `Model` from a URL, a path in Node.js, or a file's bytes. `runtime` is the onnxruntime-web module. */
export async function loadModel(source, runtime) {
  const [bytes, ort] = await Promise.all([readBytes(source), runtime ?? importRuntime()]);
  const session = await ort.InferenceSession.create(bytes, { executionProviders: ["wasm"] });
  return new Model(ort, session, readMetadata(bytes));
}

/** In a browser, a copy that `npm install` put beside this file is preferred to the content delivery network. */
async function importRuntime() {
  if (IS_NODE) return import("onnxruntime-web");
  return import(RUNTIME_LOCAL_PATH).catch(() => import(RUNTIME_CDN_URL));
}

async function readBytes(source) {
  if (source instanceof Blob) return new Uint8Array(await source.arrayBuffer());
  if (typeof source !== "string" && !(source instanceof URL)) return new Uint8Array(source);
  if (IS_NODE) return new Uint8Array(await (await import("node:fs/promises")).readFile(source));
  const response = await fetch(source);
  if (!response.ok) throw new Error(`Cannot load ${source}: the server returned ${response.status}.`);
  return new Uint8Array(await response.arrayBuffer());
}

/** onnxruntime-web does not expose a model's properties, so they are read from field 14 of its protocol buffer. */
function readMetadata(modelBytes) {
  const decoder = new TextDecoder();
  for (const property of readProtobufFields(modelBytes, 14)) {
    const [[key], [value]] = [readProtobufFields(property, 1), readProtobufFields(property, 2)];
    if (decoder.decode(key) === "nin_keras") return JSON.parse(decoder.decode(value));
  }
  throw new Error("The model has no class names, so it is corrupt or not from `nin export`.");
}

/** Return the values of a length-delimited field, in a message whose other fields are those or integers. */
function readProtobufFields(bytes, fieldNumber) {
  const values = [];
  let offset = 0;
  function readVarint() {
    let value = 0;
    for (let factor = 1; ; factor *= 128) {
      value += (bytes[offset] & 127) * factor;
      if (!(bytes[offset++] & 128)) return value;
    }
  }
  while (offset < bytes.length) {
    const [key, lengthOrValue] = [readVarint(), readVarint()];
    if ((key & 7) !== 2) continue;
    if (key >> 3 === fieldNumber) values.push(bytes.subarray(offset, offset + lengthOrValue));
    offset += lengthOrValue;
  }
  return values;
}

// Decoding. An image is {data, width, height, orientation, isJpeg}, with `data` in RGBA order as the file stores it.

/** Decode a file, or wrap the `ImageData` of a camera frame. Transparency is composited as `rule` says. */
async function decodeImage(source, rule) {
  if (source.data) return compositeAlpha({ data: source.data.slice(), width: source.width, height: source.height }, rule);
  const { bytes, orientation } = extractOrientation(await readBytes(source));
  const pixels = await (IS_NODE ? decodeInNode(bytes, rule) : decodeInBrowser(bytes, rule));
  const isJpeg = bytes[0] === 0xff && bytes[1] === 0xd8;
  return compositeAlpha({ ...pixels, isJpeg, orientation: rule.upright ? orientation : 1 }, rule);
}

async function decodeInNode(bytes, rule) {
  const { default: sharp } = await import("sharp");
  const image = sharp(bytes, { ignoreIcc: true, limitInputPixels: MAX_PIXEL_COUNT });
  const is16Bit = (await image.metadata()).depth === "ushort";
  const converted = image.toColourspace(is16Bit ? "rgb16" : "srgb").ensureAlpha();
  const { data, info } = await converted.raw({ depth: is16Bit ? "ushort" : "uchar" }).toUint8Array();
  if (!is16Bit) return { data, width: info.width, height: info.height };
  const scaleValue = (value, index) => {
    const [low, high] = index % 4 === 3 ? DEFAULT_RULE.levels : rule.levels;
    return (255 * (value - low)) / (high - low);
  };
  const values = new Uint16Array(data.buffer, data.byteOffset, data.length / 2);
  return { data: Uint8ClampedArray.from(values, scaleValue), width: info.width, height: info.height };
}

/** A canvas has 8 bits, and no color under a transparent pixel. If `rule` needs either, this throws. */
async function decodeInBrowser(bytes, rule) {
  const is16BitPng = readText(bytes, 1, 3) === "PNG" && bytes[24] === 16;
  if (is16BitPng && String(rule.levels) !== String(DEFAULT_RULE.levels)) {
    throw new Error("a browser cannot read the 16-bit values that this model needs");
  }
  const options = { colorSpaceConversion: "none", premultiplyAlpha: "none" };
  const bitmap = await createImageBitmap(new Blob([bytes]), options).catch(() => {
    throw new Error("it is not an image in a format that this browser reads");
  });
  const { width, height } = bitmap;
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  context.drawImage(bitmap, 0, 0);
  bitmap.close();
  const { data } = context.getImageData(0, 0, width, height);
  if (rule.background === null && data.some((value, index) => index % 4 === 3 && value === 0)) {
    throw new Error("a browser cannot read the colors under transparent pixels, which this model uses");
  }
  return { data, width, height };
}

function compositeAlpha(image, { background }) {
  const { data } = image;
  for (let offset = 0; background !== null && offset < data.length; offset += 4) {
    const opacity = data[offset + 3] / 255;
    for (let channel = 0; opacity < 1 && channel < 3; channel++) {
      data[offset + channel] = Math.round(opacity * data[offset + channel] + (1 - opacity) * background);
    }
  }
  return image;
}

/** Return a file's EXIF orientation, and its bytes without that. Decoders differ in the formats that they rotate. */
function extractOrientation(bytes) {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  try {
    const { start, end, payload } = findExifSegment(bytes, view) ?? {};
    if (start === undefined) return { bytes, orientation: 1 };
    const header = readText(bytes, payload, 4) === "Exif" ? payload + 6 : payload;
    const isLittleEndian = readText(bytes, header, 2) === "II";
    const directory = header + view.getUint32(header + 4, isLittleEndian);
    for (let index = 0; index < view.getUint16(directory, isLittleEndian); index++) {
      const entry = directory + 2 + 12 * index;
      if (view.getUint16(entry, isLittleEndian) !== ORIENTATION_TAG) continue;
      const orientation = view.getUint16(entry + 8, isLittleEndian);
      // A WebP file states its length, so its segment stays and only the value is cleared.
      if (readText(bytes, 0, 4) === "RIFF") return { bytes: bytes.slice().fill(0, entry + 8, entry + 10), orientation };
      return { bytes: bytes.slice().copyWithin(start, end).subarray(0, bytes.length - (end - start)), orientation };
    }
  } catch (error) {
    if (!(error instanceof RangeError)) throw error; // an image with corrupt EXIF data is read as it is stored
  }
  return { bytes, orientation: 1 };
}

/** Return the offsets of the EXIF segment of a JPEG, PNG or WebP file, and of its payload. */
function findExifSegment(bytes, view) {
  if (view.getUint16(0) === 0xffd8) {
    for (let start = 2, end; view.getUint16(start) !== 0xffda; start = end) {
      end = start + 2 + view.getUint16(start + 2);
      if (bytes[start + 1] === 0xe1 && readText(bytes, start + 4, 4) === "Exif") return { start, end, payload: start + 4 };
    }
  } else if (readText(bytes, 1, 3) === "PNG") {
    for (let start = 8, end; start < bytes.length; start = end) {
      end = start + 12 + view.getUint32(start);
      if (readText(bytes, start + 4, 4) === "eXIf") return { start, end, payload: start + 8 };
    }
  } else if (readText(bytes, 8, 4) === "WEBP") {
    for (let start = 12, end; start < bytes.length; start = end) {
      end = start + 8 + 2 * Math.ceil(view.getUint32(start + 4, true) / 2);
      if (readText(bytes, start, 4) === "EXIF") return { start, end, payload: start + 8 };
    }
  }
}

function readText(bytes, start, length) {
  return String.fromCharCode(...bytes.subarray(start, start + length));
}

// Resizing. Sizes are [height, width]. Along one axis, each target pixel has taps: pairs of a source index and a weight.

function getOrientedSize({ width, height, orientation }) {
  return TRANSPOSE_ORIENTATIONS.includes(orientation) ? [width, height] : [height, width];
}

/** Return, for each axis, the range of source pixels and the target range that it fills. */
function computeResizeRanges(sourceSize, targetSize, fit) {
  const scale = Math.max(...[0, 1].map((axis) => Math.fround(sourceSize[axis] / targetSize[axis])));
  return [0, 1].map((axis) => {
    const source = { start: 0, length: sourceSize[axis] };
    const target = { start: 0, length: targetSize[axis] };
    if (fit === "crop") {
      const lengthAtTargetRatio = Math.floor((sourceSize[1 - axis] * targetSize[axis]) / targetSize[1 - axis]);
      source.length = Math.max(1, Math.min(sourceSize[axis], lengthAtTargetRatio));
      source.start = Math.floor((sourceSize[axis] - source.length) / 2);
    }
    if (fit === "pad") {
      const resizedLength = Math.fround(sourceSize[axis] / scale);
      target.start = Math.trunc((targetSize[axis] - resizedLength) / 2);
      target.length = Math.max(1, Math.trunc(resizedLength));
    }
    return { source, target };
  });
}

/** Pillow's bilinear filter, after averaging blocks of `blockSize` pixels, as its reduced JPEG decoding does. */
function computeAntialiasedTaps(sourceLength, targetLength, blockSize) {
  const scale = sourceLength / targetLength;
  const radius = Math.max(scale, blockSize);
  return Array.from({ length: targetLength }, (_, targetIndex) => {
    const center = (targetIndex + 0.5) * scale;
    const taps = [];
    const end = Math.min(sourceLength, center + radius + blockSize);
    for (let index = Math.max(0, Math.floor(center - radius - blockSize)); index < end; index++) {
      const blockStart = index - (index % blockSize);
      const weight = 1 - Math.abs(blockStart + blockSize / 2 - center) / radius;
      if (weight > 0) taps.push([index, weight / Math.min(blockSize, sourceLength - blockStart)]);
    }
    return normalizeTaps(taps);
  });
}

/** The interpolation of `tf.image.resize`, which does not antialias. A target pixel in the padding has no taps. */
function computeTensorFlowTaps({ source, target }, targetLength, method) {
  const scale = Math.fround(source.length / target.length);
  const computeWeight = (distance) => {
    if (method === "bilinear") return Math.max(1 - distance, 0);
    if (distance < 1) return (1.5 * distance - 2.5) * distance ** 2 + 1; // the Keys cubic kernel
    return ((2.5 - 0.5 * distance) * distance - 4) * distance + 2;
  };
  return Array.from({ length: targetLength }, (_, targetIndex) => {
    if (targetIndex < target.start || targetIndex >= target.start + target.length) return [];
    const center = Math.fround((targetIndex - target.start + 0.5) * scale);
    if (method === "nearest") return [[source.start + Math.min(Math.trunc(center), source.length - 1), 1]];
    const indices = [-1, 0, 1, 2].map((offset) => Math.floor(center - 0.5) + offset);
    const validIndices = indices.filter((index) => index >= 0 && index < source.length);
    return normalizeTaps(validIndices.map((index) => [source.start + index, computeWeight(Math.abs(index + 0.5 - center))]));
  });
}

function normalizeTaps(taps) {
  const total = taps.reduce((sum, [, weight]) => sum + weight, 0);
  return taps.map(([index, weight]) => [index, weight / total]);
}

/** Return the taps of the oriented image's y axis and x axis, with indices into the stored image. */
function computeTaps(image, targetSize, rule) {
  const sourceSize = getOrientedSize(image);
  const isFlipped = [FLIP_Y_ORIENTATIONS, FLIP_X_ORIENTATIONS].map((values) => values.includes(image.orientation));
  if (TRANSPOSE_ORIENTATIONS.includes(image.orientation)) isFlipped.reverse();
  const maxBlockSize = image.isJpeg ? Math.min(...sourceSize) / (JPEG_OVERSAMPLING * Math.max(...targetSize)) : 1;
  const blockSize = [8, 4, 2].find((size) => size <= maxBlockSize) ?? 1;
  return computeResizeRanges(sourceSize, targetSize, rule.fit).map((ranges, axis) => {
    if (rule.resize === "antialiased") {
      const taps = computeAntialiasedTaps(sourceSize[axis], targetSize[axis], blockSize);
      return isFlipped[axis] ? taps.reverse() : taps; // the blocks start at the stored image's first pixel
    }
    const flipTap = ([index, weight]) => [isFlipped[axis] ? sourceSize[axis] - 1 - index : index, weight];
    return computeTensorFlowTaps(ranges, targetSize[axis], rule.resize).map((taps) => taps.map(flipTap));
  });
}

/** Return the oriented image at `targetSize`, as RGB values. The width is resized first, and then the height. */
function resizeImage(image, targetSize, rule) {
  const [yTaps, xTaps] = computeTaps(image, targetSize, rule);
  const storedStrides = [4 * image.width, 4];
  const [yStride, xStride] = TRANSPOSE_ORIENTATIONS.includes(image.orientation) ? storedStrides.reverse() : storedStrides;
  const [rowCount, rowLength] = [getOrientedSize(image)[0], 3 * targetSize[1]];
  const rows = new (rule.resize === "antialiased" ? Uint8ClampedArray : Float32Array)(rowCount * rowLength);
  const pixels = new Uint8ClampedArray(targetSize[0] * rowLength);
  xTaps.forEach((taps, x) => applyTaps(taps, image.data, xStride, yStride, rows.subarray(3 * x), rowLength, rowCount));
  yTaps.forEach((taps, y) => applyTaps(taps, rows, rowLength, 3, pixels.subarray(y * rowLength), 3, targetSize[1]));
  return pixels;
}

/** Compute a line of `pixelCount` RGB pixels, each from the same taps. A stride is the distance between two pixels. */
function applyTaps(taps, source, tapStride, sourceStride, target, targetStride, pixelCount) {
  const offsets = Int32Array.from(taps, ([index]) => index * tapStride);
  const weights = Float64Array.from(taps, ([, weight]) => weight);
  for (let pixel = 0; pixel < pixelCount; pixel++) {
    let [red, green, blue] = [0, 0, 0];
    for (let tap = 0; tap < offsets.length; tap++) {
      const offset = pixel * sourceStride + offsets[tap];
      red += weights[tap] * source[offset];
      green += weights[tap] * source[offset + 1];
      blue += weights[tap] * source[offset + 2];
    }
    target[pixel * targetStride] = red;
    target[pixel * targetStride + 1] = green;
    target[pixel * targetStride + 2] = blue;
  }
}

function convertToGrayscale(pixels) {
  return Uint8Array.from({ length: pixels.length / 3 }, (_, index) =>
    Math.round(0.299 * pixels[3 * index] + 0.587 * pixels[3 * index + 1] + 0.114 * pixels[3 * index + 2]),
  );
}

// Prediction

/** An image is a `Blob`, a file's bytes, a URL or path, or an `ImageData`. */
export class Model {
  constructor(ort, session, metadata) {
    Object.assign(this, { ort, session, metadata, rule: { ...DEFAULT_RULE, ...metadata.reading } });
    this.isMultiLabel = metadata.activation === "sigmoid";
    this.thresholds = metadata.thresholds ?? metadata.class_names.map(() => 0.5);
  }

  /** Return the model's input for `source`: uint8 values with the channels last. */
  async preprocess(source) {
    return this.#createInput(await decodeImage(source, this.rule));
  }

  /**
   * Return `label`, `confidence`, `labels`, `probabilities`, `unfamiliarity`, and the session's `outputs`.
   *
   * `labels` is `[label]`, or any number of classes for a multi-label model. A task without probabilities has only
   * `outputs`. `unfamiliarity` is null if the model has no such score.
   */
  async predict(source) {
    return this.#predictImage(await decodeImage(source, this.rule));
  }

  /** Return the result of `predict`, with a `preview` of `longerSide` pixels and the `heatmap` of `label` on that. */
  async explain(source, longerSide = 320) {
    const image = await decodeImage(source, this.rule);
    const prediction = await this.#predictImage(image);
    const imageSize = getOrientedSize(image);
    const size = imageSize.map((length) => Math.max(1, Math.round((length * longerSide) / Math.max(...imageSize))));
    const preview = { height: size[0], width: size[1], data: resizeImage(image, size, DEFAULT_RULE) };
    const classMaps = prediction.label === undefined ? undefined : prediction.outputs.class_maps;
    const heatmap = classMaps && this.#upsampleHeatmap(this.#computeHeatmap(classMaps, prediction.label), classMaps, size);
    return { ...prediction, preview, heatmap };
  }

  #createInput(image) {
    const [height, width, channelCount] = this.metadata.input_shape;
    const pixels = resizeImage(image, [height, width], this.rule);
    return channelCount === 1 ? convertToGrayscale(pixels) : new Uint8Array(pixels.buffer);
  }

  async #predictImage(image) {
    const images = new this.ort.Tensor("uint8", this.#createInput(image), [1, ...this.metadata.input_shape]);
    const outputs = await this.session.run({ images });
    const unfamiliarity = outputs.unfamiliarity?.data[0] ?? null;
    if (!outputs.probabilities) return { outputs, unfamiliarity };
    const classNames = this.metadata.class_names;
    const probabilities = Array.from(outputs.probabilities.data);
    const ratios = probabilities.map((probability, index) => probability / this.thresholds[index]);
    const scores = this.isMultiLabel ? probabilities : ratios;
    const classIndex = scores.indexOf(Math.max(...scores));
    const label = classNames[classIndex];
    const labels = this.isMultiLabel ? classNames.filter((_, index) => ratios[index] >= 1) : [label];
    return { label, confidence: probabilities[classIndex], labels, probabilities, unfamiliarity, outputs };
  }

  /** Return how far each cell's logit of `label` is above the average class, or for several labels above its mean. */
  #computeHeatmap({ data, dims: [, rowCount, columnCount, classCount] }, label) {
    const classIndex = this.metadata.class_names.indexOf(label);
    const computeMean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
    const cells = Array.from({ length: rowCount * columnCount }, (_, cell) =>
      this.thresholds.map((threshold, index) => data[cell * classCount + index] - Math.log(threshold)),
    );
    const spatialMean = computeMean(cells.map((logits) => logits[classIndex]));
    const differences = cells.map((logits) => logits[classIndex] - (this.isMultiLabel ? spatialMean : computeMean(logits)));
    const floor = Math.max(0, Math.min(...differences));
    const peak = Math.max(Math.max(...differences) - floor, 1e-12);
    return differences.map((difference) => Math.max(difference - floor, 0) / peak);
  }

  /** Interpolate the cells to an image of `size`, with each at the center of its receptive field. */
  #upsampleHeatmap(cells, { dims }, size) {
    const { origin, step } = this.metadata.map_grid;
    const ranges = computeResizeRanges(size, this.metadata.input_shape, this.rule.fit);
    const [yTaps, xTaps] = ranges.map(({ source, target }, axis) =>
      Array.from({ length: size[axis] }, (_, index) => {
        if (index < source.start || index >= source.start + source.length) return [];
        const inputPosition = target.start + ((index - source.start + 0.5) * target.length) / source.length - 0.5;
        const position = Math.min(Math.max((inputPosition - origin[axis]) / step[axis], 0), dims[axis + 1] - 1);
        return [
          [Math.floor(position), 1 - (position % 1)],
          [Math.ceil(position), position % 1],
        ];
      }),
    );
    return Float32Array.from({ length: size[0] * size[1] }, (_, pixel) => {
      let value = 0;
      for (const [row, rowWeight] of yTaps[Math.floor(pixel / size[1])]) {
        for (const [column, columnWeight] of xTaps[pixel % size[1]]) {
          value += rowWeight * columnWeight * cells[row * dims[2] + column];
        }
      }
      return value;
    });
  }
}

// The command line, which prints as the other clients do

const CONTROL_CHARACTERS = /[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]/g;

function formatLine(...cells) {
  const escapeCharacter = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return cells.map((cell) => cell.replace(CONTROL_CHARACTERS, escapeCharacter)).join("\t");
}

/** Return the rows of cells to show for a prediction: one for each label, or one with the outputs of another task. */
export function describePrediction(model, { labels, probabilities, outputs }) {
  if (!labels) {
    const names = Object.keys(outputs).filter((name) => !["class_maps", "embedding"].includes(name));
    return [names.sort().map((name) => `${name}=${Array.from(outputs[name].data, (value) => value.toPrecision(6))}`)];
  }
  const rows = labels.map((label) => [label, probabilities[model.metadata.class_names.indexOf(label)].toFixed(4)]);
  return rows.length ? rows : [["-", "-"]];
}

if (import.meta.main) {
  const [modelPath, ...imagePaths] = process.argv.slice(2);
  const model = await loadModel(modelPath);
  for (const path of imagePaths) {
    try {
      const prediction = await model.predict(path);
      const flags = prediction.labels && prediction.unfamiliarity > 1 ? ["unfamiliar"] : [];
      for (const cells of describePrediction(model, prediction)) console.log(formatLine(path, ...cells, ...flags));
    } catch (error) {
      console.error(formatLine(`Cannot label ${path}: ${error.message}`));
      process.exitCode = 1;
    }
  }
}
