// The bytes that a job takes at its peak, for a model as config.js describes it. Each job gives its parts.
// They are the tensors that transformers and PEFT hold, with an attention kernel that keeps no scores.

// A precision has the bytes of a `weight` and of a `product`'s inputs, and for quantized weights their `bits`.
const PRECISIONS = {
  bfloat16: { weight: 2, product: 2 },
  float32: { weight: 4, product: 4 },
  "8-bit": { weight: 2, product: 2, bits: 8 },
  "4-bit": { weight: 2, product: 2, bits: 4 },
  mixed: { weight: 4, product: 2 },
};

// A quantized weight also pays half a bit for its share of a scale. Embeddings and the head stay at 8 bits.
function weightBytes(model, { weight, bits }) {
  if (!bits) return model.parameters * weight;
  return (model.matrices * (bits + 0.5) + model.embeddings * 8.5) / 8 + model.vectors * weight;
}

// For each way, what one process allocates and what it maps: given the file's bytes, those of the model
// in float32, and the number of ranks.
const WAYS = {
  "stow.load_model": (file) => [file, 0],
  "stow.load_model, with mmap=True": (file) => [0, file],
  "stow.load_model, sharded": (file, built, ranks) => [file / ranks, 0],
  "build, then load_state_dict": (file, built) => [built + file, 0],
  "the same, with mmap=True": (file, built) => [built, file],
  "meta and assign, no mmap": (file) => [file, 0],
};

function loading(model, precision, { way, ranks }) {
  if (precision.bits && way.endsWith("sharded")) throw new Refusal("Quantized weights can't be sharded.");
  const [own, mapped] = WAYS[way](weightBytes(model, precision), 4 * model.parameters, ranks);
  return { allocated: ranks * own, mapped }; // the ranks share mapped pages
}

// The peak comes as the last layer reads a prompt of all the tokens.
function generating(model, precision, { tokens }) {
  const { hidden, inner, keys, layers, activeExperts } = model;
  const mlp = activeExperts
    ? activeExperts * (4 * inner + 2 * hidden)
    : (model.fused || model.gpt2 ? 4 : 3) * inner;
  return {
    weights: weightBytes(model, precision),
    "key-value cache": tokens * layers * 2 * keys * precision.product,
    activations: tokens * (mlp + 4 * hidden) * precision.product,
  };
}

// What one layer keeps of each token for the backward pass. A frozen weight needs no gradient, and so no input.
function keptByLayer(model, { weight, product }, frozen) {
  const { hidden, inner, queries, keys, activeExperts } = model;
  // A norm keeps its input, in float32, and for its weight's gradient the normalized input too.
  const perNormed = (bytes) => (model.gpt2 ? bytes : 4 + (frozen ? 0 : model.floatNorms ? 4 : bytes));
  const norms =
    (model.normsPerLayer ?? 2) * hidden * perNormed(weight) +
    (model.headNorms ? (queries + keys) * perNormed(product) : 0);
  // Queries, keys, values and the result. Values that are a slice of a fused layer's output keep all of it.
  const attention = product * (2 * queries + 2 * keys + (model.fused ? queries + keys : 0));
  const activation = product * inner * (model.gpt2 ? 4 : 3);

  // The linear layers' inputs. Layers that share one keep it once, unless each casts it to another dtype.
  const inputBytes = frozen ? 4 : product; // PEFT's adapters are in float32
  const shared = activeExperts ? hidden : 2 * hidden + inner;
  const inputs = inputBytes * (inputBytes === weight ? shared : total(model.linears.map(([width]) => width)));
  if (!activeExperts) return norms + attention + activation + inputs;
  const expert = activation + product * (frozen ? hidden : inner + 2 * hidden);
  return norms + attention + inputs + activeExperts * expert;
}

function activations(model, precision, { tokens, checkpointing }, frozen) {
  const layer = keptByLayer(model, precision, frozen);
  // The log-probabilities, their gradient and that of the logits, all in float32.
  const loss = 12 * model.vocabulary + 4 * model.hidden;
  // A layer's backward pass makes gradients of its widest activations before it frees any.
  // Those that pass through an adapter are in float32, and there is one more.
  const backward = (frozen ? 3 * 4 : 2 * precision.product) * model.inner * (model.activeExperts || 1);
  if (!checkpointing) return tokens * (model.layers * layer + Math.max(loss, backward));
  // Only each layer's input is kept, and one layer at a time is run again.
  return tokens * (model.layers * model.hidden * precision.weight + Math.max(loss, layer + backward));
}

// AdamW keeps two averages for each parameter that it trains.
function lora(model, precision, settings) {
  const adapters = 4 * model.layers * settings.rank * total(model.linears.flat());
  return {
    weights: weightBytes(model, precision) + adapters,
    gradients: adapters,
    optimizer: 2 * adapters,
    activations: activations(model, precision, settings, true),
  };
}

function training(model, precision, settings) {
  const weights = weightBytes(model, precision);
  const table = model.vocabulary * model.hidden;
  // Under autocast, each matrix also has a copy in bfloat16.
  const copies = precision.weight > precision.product ? precision.product * (model.matrices + table) : 0;
  // With few tokens, the peak comes at the end instead, when the embedding's gradient is added up.
  const working = Math.max(
    copies + activations(model, precision, settings, false),
    2 * table * precision.weight,
  );
  return { weights, gradients: weights, optimizer: 2 * weights, activations: working };
}
