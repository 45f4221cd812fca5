// What a question to a page may use: its painted pixels, and the pointer.

const all = (selector) => [...document.querySelectorAll(selector)];
const one = (selector) => document.querySelector(selector);

// For each column of the GPU plot that has a metric's colour, its place and how many pixels have it.
function paintedColumns(metric) {
  const canvas = one("canvas.gpu");
  const hex = getComputedStyle(canvas).getPropertyValue(`--${metric}`);
  // From a copy, since Chromium warns of a canvas that is read twice.
  const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
  copy.drawImage(canvas, 0, 0);
  const pixels = new DataView(copy.getImageData(0, 0, canvas.width, canvas.height).data.buffer);
  const wanted = parseInt(`${hex.slice(1)}ff`, 16);
  const heights = new Array(canvas.width).fill(0);
  for (let pixel = 0; pixel < canvas.width * canvas.height; pixel++) {
    if (pixels.getUint32(4 * pixel) === wanted) heights[pixel % canvas.width]++;
  }
  return heights.map((heightPx, x) => ({ x, heightPx })).filter((column) => column.heightPx);
}

// The tallest column, and how many times taller than the median one it is.
function spike(metric) {
  const columns = paintedColumns(metric).sort((a, b) => b.heightPx - a.heightPx);
  const widthPx = columns.filter((column) => column.heightPx === columns[0].heightPx).length;
  return { x: columns[0].x, widthPx, ratio: columns[0].heightPx / columns[columns.length >> 1].heightPx };
}

function point(type, x) {
  const { left, top } = one("canvas.gpu").getBoundingClientRect();
  one("canvas.gpu").dispatchEvent(new PointerEvent(type, { bubbles: true, clientX: left + x + 0.5, clientY: top + 50 }));
}

// It takes the page's place, in characters that the dump of the page leaves as they are.
function answer(question) {
  const spell = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  const made = document.createElement("answer");
  made.textContent = JSON.stringify(question()).replace(/[<>&\u00a0]/g, spell);
  document.documentElement.replaceChildren(made);
}
