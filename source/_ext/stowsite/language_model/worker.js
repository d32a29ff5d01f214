// Runs the model in float and quantized, off the page's thread. The first message brings the model. Each
// later one is {prompt, bits, rotate, everything}, and is answered with what both make of it.

const MOST_PROMPT_TOKENS = 32;
const NEW_TOKENS = 12;
const REPETITION_PENALTY = 1.3; // as in transformers. Without it, so small a model soon goes in circles.
const SHOWN = 6;
// The embedding and the head, which the library keeps at 8 bits unless it is told otherwise.
const FRAGILE = ["embed_in.weight", "head.weight"];

// The value of each pattern of 16 bits, as a float16. A model holds no infinity or NaN.
const FLOAT16 = Float32Array.from({ length: 2 ** 16 }, (_, bits) => {
  const [sign, exponent, fraction] = [bits >> 15, (bits >> 10) & 31, (bits & 1023) / 1024];
  return (sign ? -1 : 1) * (exponent ? 1 + fraction : fraction) * 2 ** (Math.max(exponent, 1) - 15);
});

function widened(halves) {
  const values = new Float32Array(halves.length);
  for (let i = 0; i < values.length; i++) values[i] = FLOAT16[halves[i]];
  return values;
}

function likeliest(scores) {
  return scores.reduce((best, score, token) => (score > scores[best] ? token : best), 0);
}

// A model that has read a prompt.
class Reading {
  constructor(model, prompt) {
    Object.assign(this, { model, prompt, cache: model.newCache() });
    this.logits = model.logits(prompt.map((token) => model.read(token, this.cache)).at(-1));
  }

  // Go on from the prompt, with `choose(logits, tokens so far)`. Gives the tokens, and the logits before each.
  continue(choose) {
    const cache = this.cache.map((seen) => [...seen]);
    const [tokens, logits] = [[choose(this.logits, [])], [this.logits]];
    while (tokens.length < NEW_TOKENS) {
      logits.push(this.model.logits(this.model.read(tokens.at(-1), cache)));
      tokens.push(choose(logits.at(-1), tokens));
    }
    return { tokens, logits };
  }

  write() {
    return this.continue((logits, written) => {
      const scores = logits.slice();
      for (const token of new Set([...this.prompt, ...written])) {
        scores[token] *= scores[token] > 0 ? 1 / REPETITION_PENALTY : REPETITION_PENALTY;
      }
      return likeliest(scores);
    });
  }
}

// The Kullback-Leibler divergence of the second logits' probabilities from the first's.
function divergence(floatLogits, otherLogits) {
  const [p, q] = [floatLogits, otherLogits].map(logSoftmax);
  return p.reduce((result, logP, token) => result + Math.exp(logP) * (logP - q[token]), 0);
}

class Comparison {
  // `tensors` has each one's name, shape and, for a matrix, input scales, in the order of the `bytes`.
  constructor({ config, tokenizer, tensors, bytes }) {
    const [float, quantized] = [{}, {}];
    this.matrices = new Map();
    this.floatBytes = bytes.length;
    let at = 0;
    for (const { name, shape, inputScales } of tensors) {
      const values = widened(
        new Uint16Array(
          bytes.buffer,
          at,
          shape.reduce((a, b) => a * b),
        ),
      );
      at += 2 * values.length;
      float[name] = quantized[name] = inputScales ? new Matrix(values, shape[1]) : values;
      if (!inputScales) continue;
      quantized[name] = new QuantizedMatrix(float[name], Float32Array.from(inputScales));
      this.matrices.set(name, quantized[name]);
    }
    this.tokenizer = new Tokenizer(tokenizer);
    this.floatModel = new Transformer(config, float);
    this.quantizedModel = new Transformer(config, quantized);
  }

  // The float model's part changes only with the prompt.
  inFloat(prompt) {
    if (String(prompt) !== String(this.float?.prompt))
      this.float = { prompt, ...new Reading(this.floatModel, prompt).write() };
    return this.float;
  }

  // The tokens that either model finds likeliest, with both their probabilities.
  nextTokens(floatLogits, quantizedLogits) {
    const [float, quantized] = [floatLogits, quantizedLogits].map((logits) =>
      logSoftmax(logits).map(Math.exp),
    );
    const either = float.map((share, token) => Math.max(share, quantized[token]));
    const rows = [];
    while (rows.length < SHOWN) {
      const token = likeliest(either);
      either[token] = -1;
      rows.push({
        token,
        text: this.tokenizer.decode([token]),
        float: float[token],
        quantized: quantized[token],
      });
    }
    return rows.sort((a, b) => b.float - a.float);
  }

  answer({ prompt: text, bits, rotate, everything }) {
    // A space belongs to the word after it. One at the end would be a token that the model hardly knows.
    const tokens = this.tokenizer.encode(text.replace(/ +$/, ""));
    const prompt = tokens.length ? tokens.slice(-MOST_PROMPT_TOKENS) : [this.floatModel.config.startToken];
    const float = this.inFloat(prompt);
    for (const [name, matrix] of this.matrices) {
      if (everything || !FRAGILE.includes(name)) matrix.configure(bits, rotate);
      else matrix.configure(8, false);
    }
    const reading = new Reading(this.quantizedModel, prompt);
    const written = reading.write();
    const following = reading.continue((_, soFar) => float.tokens[soFar.length]);
    const saved = sum(
      [...this.matrices.values()].map((matrix) => 2 * matrix.source.values.length - matrix.bytes),
    );
    const parted = written.tokens.findIndex((token, i) => token !== float.tokens[i]);
    return {
      bits,
      rotate,
      prompt,
      promptText: tokens.length ? this.tokenizer.decode(prompt) : "",
      skipped: Math.max(0, tokens.length - prompt.length),
      next: this.nextTokens(float.logits[0], reading.logits),
      divergence: sum(float.logits.map((logits, i) => divergence(logits, following.logits[i]))) / NEW_TOKENS,
      float: this.described(float.tokens, parted, this.floatBytes),
      quantized: this.described(written.tokens, parted, this.floatBytes - saved),
    };
  }

  // A model's text, before and after the token at which the two models part.
  described(tokens, parted, bytes) {
    const at = parted < 0 ? tokens.length : parted;
    return {
      tokens,
      bytes,
      same: this.tokenizer.decode(tokens.slice(0, at)),
      own: this.tokenizer.decode(tokens.slice(at)),
    };
  }
}

onmessage = ({ data: model }) => {
  const comparison = new Comparison(model);
  onmessage = ({ data: question }) => postMessage(comparison.answer(question));
};
