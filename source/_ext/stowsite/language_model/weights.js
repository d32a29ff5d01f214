// A model's matrices, in float or quantized. Either kind can multiply a vector, and give one of its rows.

const GROUP_SIZE = 32;
const ROTATED_TOGETHER = 64; // as in torchstow/quant/rotation.py

// Mix each block of values by a Hadamard matrix, in place. Doing it twice gives them back.
function hadamard(values) {
  for (let step = 1; step < ROTATED_TOGETHER; step *= 2) {
    for (let start = 0; start < values.length; start += 2 * step) {
      for (let i = start; i < start + step; i++) {
        const first = values[i];
        const second = values[i + step];
        values[i] = first + second;
        values[i + step] = first - second;
      }
    }
  }
  const shrink = 1 / Math.sqrt(ROTATED_TOGETHER);
  for (let i = 0; i < values.length; i++) values[i] *= shrink;
  return values;
}

class Matrix {
  // `values` is [rows, columns].
  constructor(values, columns) {
    Object.assign(this, { values, columns, rows: values.length / columns });
  }

  row(index) {
    return this.values.subarray(index * this.columns, (index + 1) * this.columns);
  }

  // Four rows at a time, since four sums that don't wait for each other are much faster than one.
  times(x) {
    const { values, rows, columns } = this;
    const y = new Float32Array(rows);
    for (let row = 0; row < rows; row += 4) {
      let a = 0;
      let b = 0;
      let c = 0;
      let d = 0;
      for (let i = 0, at = row * columns; i < columns; i++, at++) {
        const input = x[i];
        a += input * values[at];
        b += input * values[at + columns];
        c += input * values[at + 2 * columns];
        d += input * values[at + 3 * columns];
      }
      y[row] = a;
      y[row + 1] = b;
      y[row + 2] = c;
      y[row + 3] = d;
    }
    return y;
  }
}

// What IntxConfig(bits, weight_only=True) computes. It keeps the values that the codes stand for, not the codes.
class QuantizedMatrix {
  // `inputScales` balance the inputs before they are rotated.
  constructor(source, inputScales) {
    Object.assign(this, {
      source,
      inputScales,
      rounded: new Matrix(new Float32Array(source.values.length), source.columns),
    });
  }

  // Nothing is rounded until it is used: a text needs only a few rows of the embedding.
  configure(bits, rotate) {
    if (bits === this.bits && rotate === this.rotate) return;
    Object.assign(this, { bits, rotate, rounder: new Rounder(bits, GROUP_SIZE), isRounded: false });
  }

  roundRow(index) {
    const [row, scales] = [this.rounded.row(index), this.inputScales];
    row.set(this.source.row(index));
    if (this.rotate) {
      for (let i = 0; i < row.length; i++) row[i] /= scales[i];
      hadamard(row);
    }
    for (let start = 0; start < row.length; start += GROUP_SIZE) this.rounder.round(row, start);
    return row;
  }

  row(index) {
    const row = this.roundRow(index).slice();
    return this.rotate ? hadamard(row).map((value, i) => value * this.inputScales[i]) : row;
  }

  times(x) {
    if (!this.isRounded) for (let index = 0; index < this.source.rows; index++) this.roundRow(index);
    this.isRounded = true;
    return this.rounded.times(this.rotate ? hadamard(x.map((value, i) => value * this.inputScales[i])) : x);
  }

  // In a file: the codes, a bfloat16 scale for each group, and if it is rotated a float32 for each input.
  get bytes() {
    const count = this.source.values.length;
    return (count * this.bits) / 8 + (2 * count) / GROUP_SIZE + (this.rotate ? 4 * this.source.columns : 0);
  }
}
