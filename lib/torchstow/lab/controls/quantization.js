// Quantize real weights as torchstow/quant/rounding.py does, and show the grid, the error and the bytes.

const single = Math.fround;

function roundHalfEven(x) {
  const rounded = Math.round(x);
  return Math.abs(x % 1) === 0.5 && rounded % 2 ? rounded - 1 : rounded;
}

function toBfloat16(x) {
  const bits = new Uint32Array(Float32Array.of(x).buffer);
  bits[0] = (bits[0] + 0x7fff + ((bits[0] >>> 16) & 1)) & 0xffff0000;
  return new Float32Array(bits.buffer)[0];
}

// Add up as kernels/grid_search.cpp does, in eight float32 lanes, so that a near tie falls the same way.
function totalInLanes(values) {
  const lanes = new Float32Array(8);
  values.forEach((value, i) => (lanes[i % 8] += single(value)));
  return lanes.reduce((sum, lane) => single(sum + lane));
}

// The values that one group can take are scale * (code - zero). Try a few such grids, and keep the best.
function chooseGrid(group, bits, zeroPoint) {
  const [low, high] = [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1];
  const clamp = (code) => Math.max(low, Math.min(high, code));
  const nearest = (x, { scale, zero }) => clamp(roundHalfEven(single(single(x / (scale || 1)) + zero)));
  const peak = Math.max(...group.map(Math.abs), 1e-38);
  const unit = group.map((x) => single(x / peak));
  const importance = unit.map((x) => (bits > 2 ? single(x * x) : Number(x !== 0)));
  const [least, most] = [Math.min(0, ...unit), Math.max(0, ...unit)];
  const implied = bits === 1 ? -0.5 : 0;
  let candidates = [{ scale: 1, zero: implied }];
  if (zeroPoint) {
    candidates = [0, -0.5, 0.4, 0.8].map((spare) => {
      const scale = single(Math.max(single(most - least), 1e-38) / single(high - low + spare));
      return { scale, zero: clamp(roundHalfEven(single(low + high - single(single(most + least) / scale)) / 2)) };
    });
  } else if (bits > 1) {
    const extreme = most > -least ? most : least;
    candidates = [low, low + 0.5, low + 1, low - 0.4, high].map((code) => ({ scale: single(extreme / single(code)), zero: 0 }));
  }
  let best = { scale: 0, zero: implied, gain: 0 };
  for (const candidate of candidates) {
    const steps = unit.map((x) => nearest(x, candidate) - candidate.zero);
    const overlap = totalInLanes(steps.map((step, i) => step * single(importance[i] * unit[i])));
    const scale = single(overlap / Math.max(totalInLanes(steps.map((step, i) => step * step * importance[i])), 1e-38));
    const gain = single(scale * overlap);
    if (gain > single(best.gain * single(1 + 1e-6))) best = { scale, zero: candidate.zero, gain };
  }
  const grid = { scale: toBfloat16(best.scale * peak), zero: best.zero };
  const valueOf = (code) => grid.scale * (code - grid.zero);
  return { levels: range(2 ** bits).map((i) => valueOf(low + i)), values: group.map((x) => valueOf(nearest(x, grid))) };
}

// The start of the first row: each weight, the value that it becomes, and its group's grid.
function plot(row, groups, width) {
  const shown = Math.min(64, row.length);
  const [WIDE, HIGH] = [360, 190];
  const limit = 1.1 * Math.max(...row.slice(0, shown).map(Math.abs), 1e-30);
  const x = (column) => (WIDE * column) / shown;
  const y = (value) => (HIGH / 2) * (1 - value / limit);
  const marks = [];
  groups.slice(0, Math.ceil(shown / width)).forEach(({ levels, values }, g) => {
    const [x1, x2] = [x(g * width) + 1, x(Math.min(shown, (g + 1) * width)) - 1];
    for (const level of levels) marks.push(element("line", { class: "stow-level", x1, x2, y1: y(level), y2: y(level) }));
    values.slice(0, shown - g * width).forEach((value, i) => {
      const [at, exact] = [x(g * width + i + 0.5), y(row[g * width + i])];
      marks.push(element("line", { class: "stow-miss", x1: at, x2: at, y1: exact, y2: y(value) }));
      marks.push(element("circle", { class: "stow-dot", cx: at, cy: exact, r: 1.9 }));
    });
  });
  const label = "Weights as dots, the values that their group can take as lines, and each one's rounding error.";
  return element("svg", { viewBox: `0 0 ${WIDE} ${HIGH}`, role: "img", "aria-label": label }, ...marks);
}

function render(root, { weights, source }) {
  const columns = weights[0].length;
  const bits = slider("bits", "bits", [1, 2, 3, 4, 5, 6, 7, 8], 4);
  const size = slider("group", "group size", [8, 16, 32, 64, 128, null], 32, (n) => String(n ?? "whole row"));
  const outlier = slider("outlier", "outlier", [0, 2, 4, 8, 16], 0, (n) => (n ? `${n} × largest` : "none"));
  const zero = checkbox("zero", "zero point");
  follow(root, [bits, size, outlier, zero], () => {
    const rows = weights.map((row) => [...row]);
    const place = Math.min(5, columns - 1);
    if (outlier.read()) rows.forEach((row) => (row[place] = outlier.read() * Math.max(...row.map(Math.abs))));
    const width = Math.min(size.read() ?? columns, columns);
    const starts = range(Math.ceil(columns / width)).map((g) => g * width);
    const grids = rows.map((row) => starts.map((at) => chooseGrid(row.slice(at, at + width), bits.read(), zero.read())));
    // An outlier is rounded well. The error is that of the other weights, which pay for it.
    const others = (matrix) => matrix.flatMap((row) => row.filter((_, i) => !outlier.read() || i !== place));
    const [exact, rounded] = [others(rows), others(grids.map((row) => row.flatMap((grid) => grid.values)))];
    const norm = (values) => Math.sqrt(total(values.map((value) => value * value)));
    const error = norm(exact.map((value, i) => value - rounded[i])) / (norm(exact) || 1);
    // Storage comes in blocks of 16 rows by 32 columns.
    const perRow = Math.ceil(columns / 32) * 4 * bits.read() + starts.length * (2 + zero.read());
    const bytes = Math.ceil(rows.length / 16) * 16 * perRow;
    const count = rows.length * columns;
    return [
      plot(rows[0], grids[0], width),
      element("p", { class: "stow-note" }, "The start of one row. Dots are weights, and grey lines the values that their group can take. Orange is the rounding error."),
      element("p", {}, `Error${outlier.read() ? " in the other weights" : ""}: `, result("error", error, `${(100 * error).toFixed(1)}%`),
        ". Size: ", result("bytes", bytes), ` bytes, against ${grouped(4 * count)} in float32. That is ${((8 * bytes) / count).toFixed(2)} bits a weight.`),
      element("p", { class: "stow-note" }, `${rows.length} × ${columns} weights of ${source}. An outlier replaces one weight in each row.`),
    ];
  });
}
