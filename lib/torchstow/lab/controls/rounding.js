// Rounding weights as torchstow/quant/rounding.py does, in float32 and in the same order, so that the results
// are the same. A language model's weights pass through here on every move of a slider, hence the plain loops.

const single = Math.fround;
const TINY = 2 ** -126;

// Adding this leaves a number no bits for a fraction, so it is rounded: halves to even, as torch rounds them.
const NO_FRACTION = 1.5 * 2 ** 52;

function roundBetween(x, low, high) {
  return (x < low ? low : x > high ? high : x) + NO_FRACTION - NO_FRACTION;
}

const oneFloat = new Float32Array(1);
const itsBits = new Uint32Array(oneFloat.buffer);

function toBfloat16(x) {
  oneFloat[0] = x;
  itsBits[0] = (itsBits[0] + 0x7fff + ((itsBits[0] >>> 16) & 1)) & 0xffff0000;
  return oneFloat[0];
}

// How many scales the nearest value of a grid is from zero.
function nearestStep(x, scale, zero, low, high) {
  const steps = single(x / scale);
  return zero ? roundBetween(single(steps + zero), low, high) - zero : roundBetween(steps, low, high);
}

// Rounds groups of `size` weights. The values that one group can take, its grid, are scale * (code - zero).
class Rounder {
  constructor(bits, size, zeroPoint = false) {
    Object.assign(this, { bits, size, zeroPoint, low: -(2 ** (bits - 1)), high: 2 ** (bits - 1) - 1 });
    this.extremeCodes = [this.low, this.low + 0.5, this.low + 1, this.low - 0.4, this.high].map(single);
    this.unit = new Float64Array(size); // the group, over its largest weight
    this.importance = new Float64Array(size);
    this.weighted = new Float64Array(size);
  }

  // Grids that put the group's extremes at, or a little off, the ends of the codes' range.
  candidates(least, most) {
    const { low, high } = this;
    if (this.zeroPoint) {
      return [0, -0.5, 0.4, 0.8].map((spare) => {
        const scale = single(Math.max(single(most - least), TINY) / single(high - low + spare));
        const middle = single(low + high - single(single(most + least) / scale)) / 2;
        return { scale, zero: roundBetween(middle, low, high) };
      });
    }
    if (this.bits === 1) return [{ scale: 1, zero: -0.5 }];
    const extreme = most > -least ? most : least;
    return this.extremeCodes.map((code) => ({ scale: single(extreme / code), zero: 0 }));
  }

  // The best scale for the codes that a grid gives, and the error that it removes.
  fit({ scale, zero }) {
    const { unit, importance, weighted, size, low, high } = this;
    const divisor = scale || 1;
    let overlap = 0;
    let norm = 0;
    // kernels/grid_search.cpp adds up in eight lanes. So does this, so that a near tie falls the same way.
    for (let lane = 0; lane < 8; lane++) {
      let laneOverlap = 0;
      let laneNorm = 0;
      for (let i = lane; i < size; i += 8) {
        const step = nearestStep(unit[i], divisor, zero, low, high);
        laneOverlap = single(laneOverlap + single(step * weighted[i]));
        laneNorm = single(laneNorm + single(step * step * importance[i]));
      }
      overlap = single(overlap + laneOverlap);
      norm = single(norm + laneNorm);
    }
    const fitted = single(overlap / Math.max(norm, TINY));
    return { scale: fitted, zero, gain: single(fitted * overlap) };
  }

  // The best of a few grids for the group that begins at `start`.
  chooseGrid(values, start) {
    const { unit, importance, weighted, size, bits } = this;
    let least = 0;
    let most = 0;
    for (let i = start; i < start + size; i++) {
      if (values[i] < least) least = values[i];
      if (values[i] > most) most = values[i];
    }
    const peak = Math.max(-least, most, TINY);
    for (let i = 0; i < size; i++) {
      unit[i] = single(values[start + i] / peak);
      // Large weights count most. With one or two bits, clipping them is the lesser evil.
      importance[i] = bits > 2 ? single(unit[i] * unit[i]) : Number(unit[i] !== 0);
      weighted[i] = single(importance[i] * unit[i]);
    }
    let best = { scale: 0, zero: bits === 1 ? -0.5 : 0, gain: 0 };
    for (const candidate of this.candidates(single(least / peak), single(most / peak))) {
      const fitted = this.fit(candidate);
      if (fitted.gain > single(best.gain * single(1 + 1e-6))) best = fitted;
    }
    return { scale: toBfloat16(best.scale * peak), zero: best.zero };
  }

  // Put each weight of the group that begins at `start` on its grid, in place. Gives the grid.
  round(values, start = 0) {
    const grid = this.chooseGrid(values, start);
    const { scale, zero } = grid;
    const { size, low, high } = this;
    for (let i = start; i < start + size; i++) {
      values[i] = scale * nearestStep(values[i], scale || 1, zero, low, high);
    }
    return grid;
  }
}
