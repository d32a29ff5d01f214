// GPT-NeoX, the architecture of the Pythia models, one token at a time.

function add(x, y) {
  return x.map((value, i) => value + y[i]);
}

function sum(values) {
  return values.reduce((result, value) => result + value, 0);
}

function logSoftmax(scores) {
  const most = scores.reduce((a, b) => Math.max(a, b));
  const logSum = Math.log(scores.reduce((result, score) => result + Math.exp(score - most), 0));
  return scores.map((score) => score - most - logSum);
}

// x times the normal distribution's share below x. erf is formula 7.1.26 of Abramowitz and Stegun.
function gelu(x) {
  const t = 1 / (1 + 0.3275911 * Math.abs(x) * Math.SQRT1_2);
  const series =
    t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  const erf = Math.sign(x) * (1 - series * Math.exp((-x * x) / 2));
  return (x * (1 + erf)) / 2;
}

class Transformer {
  // `weights` has a matrix or a vector for each name of the state dict.
  constructor(config, weights) {
    Object.assign(this, { config, weights });
  }

  linear(name, x) {
    return add(this.weights[`${name}.weight`].times(x), this.weights[`${name}.bias`]);
  }

  layerNorm(name, x) {
    const [weight, bias] = [this.weights[`${name}.weight`], this.weights[`${name}.bias`]];
    const mean = sum(x) / x.length;
    const spread = Math.sqrt(sum(x.map((value) => (value - mean) ** 2)) / x.length + this.config.epsilon);
    return x.map((value, i) => ((value - mean) / spread) * weight[i] + bias[i]);
  }

  // Tell a query or a key its position, in place: pairs of its first values turn, each at a speed of its own.
  turn(vector, position) {
    const pairs = this.config.rotaryWidth / 2;
    for (let i = 0; i < pairs; i++) {
      const angle = position * this.config.rotaryBase ** (-i / pairs);
      const [x, y] = [vector[i], vector[i + pairs]];
      vector[i] = x * Math.cos(angle) - y * Math.sin(angle);
      vector[i + pairs] = y * Math.cos(angle) + x * Math.sin(angle);
    }
  }

  // `seen` has, for each token up to this one, its [heads, 3, width] queries, keys and values.
  attend(seen) {
    const { heads, headWidth: width } = this.config;
    const [current, mixed] = [seen.at(-1), new Float32Array(heads * width)];
    for (let head = 0; head < heads; head++) {
      const [query, key, value] = [0, 1, 2].map((part) => (3 * head + part) * width);
      for (const start of [query, key]) this.turn(current.subarray(start), seen.length - 1);
      const scores = seen.map((other) => {
        let score = 0;
        for (let i = 0; i < width; i++) score += current[query + i] * other[key + i];
        return score / Math.sqrt(width);
      });
      logSoftmax(scores).forEach((logShare, position) => {
        const share = Math.exp(logShare);
        for (let i = 0; i < width; i++) mixed[head * width + i] += share * seen[position][value + i];
      });
    }
    return mixed;
  }

  // The key-value cache of a text that has not begun.
  newCache() {
    return Array.from({ length: this.config.layers }, () => []);
  }

  // Take in one more token, which the cache then has too. Gives the last layer's output.
  read(token, cache) {
    let x = this.weights["embed_in.weight"].row(token);
    cache.forEach((seen, index) => {
      const layer = `layers.${index}`;
      seen.push(
        this.linear(`${layer}.attention.query_key_value`, this.layerNorm(`${layer}.input_layernorm`, x)),
      );
      const attended = this.linear(`${layer}.attention.dense`, this.attend(seen));
      // The two halves of a layer work side by side, on the same input.
      const inner = this.linear(
        `${layer}.mlp.dense_h_to_4h`,
        this.layerNorm(`${layer}.post_attention_layernorm`, x),
      );
      x = add(x, add(attended, this.linear(`${layer}.mlp.dense_4h_to_h`, inner.map(gelu))));
    });
    return x;
  }

  // A score for each token that could come next.
  logits(output) {
    return this.weights["head.weight"].times(this.layerNorm("final_layer_norm", output));
  }
}
