// Quantize real weights, and show the grid, the error and the bytes.

// A group's rounded weights, and all the values that it can take.
function quantized(group, bits, zeroPoint) {
  const [rounder, values] = [new Rounder(bits, group.length, zeroPoint), Float32Array.from(group)];
  const { scale, zero } = rounder.round(values);
  return { values: [...values], levels: range(2 ** bits).map((i) => scale * (rounder.low + i - zero)) };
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
    for (const level of levels)
      marks.push(element("line", { class: "stow-level", x1, x2, y1: y(level), y2: y(level) }));
    values.slice(0, shown - g * width).forEach((value, i) => {
      const [at, exact] = [x(g * width + i + 0.5), y(row[g * width + i])];
      marks.push(element("line", { class: "stow-miss", x1: at, x2: at, y1: exact, y2: y(value) }));
      marks.push(element("circle", { class: "stow-dot", cx: at, cy: exact, r: 1.9 }));
    });
  });
  const label =
    "Weights as dots, the values that their group can take as lines, and each one's rounding error.";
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
    const grids = rows.map((row) =>
      starts.map((at) => quantized(row.slice(at, at + width), bits.read(), zero.read())),
    );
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
      note(
        "The start of one row. Dots are weights, and grey lines the values that their group can take. Orange is the rounding error.",
      ),
      element(
        "p",
        {},
        `Error${outlier.read() ? " in the other weights" : ""}: `,
        result("error", error, `${(100 * error).toFixed(1)}%`),
        ". Size: ",
        result("bytes", bytes),
        ` bytes, against ${grouped(4 * count)} in float32. That is ${((8 * bytes) / count).toFixed(2)} bits a weight.`,
      ),
      note(`${rows.length} × ${columns} weights of ${source}. An outlier replaces one weight in each row.`),
    ];
  });
}
