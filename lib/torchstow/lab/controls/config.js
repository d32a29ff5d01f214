// What a language model is made of, read from its config.json as transformers would build it.

// How each family differs from Llama. `defaults` are for the settings that its config may leave out.
const FAMILIES = {
  llama: {},
  mistral: { defaults: { num_key_value_heads: 8 } },
  mixtral: { defaults: { num_key_value_heads: 8 }, expertWidth: "intermediate_size" },
  qwen2: { inputBias: true },
  qwen3: { defaults: { head_dim: 128 }, headNorms: true },
  qwen3_moe: { defaults: { num_key_value_heads: 4 }, headNorms: true, expertWidth: "moe_intermediate_size" },
  phi3: { fused: true },
  smollm3: { defaults: { tie_word_embeddings: true, num_key_value_heads: 4 } },
  gemma3_text: {
    defaults: {
      tie_word_embeddings: true,
      head_dim: 256,
      num_attention_heads: 8,
      num_key_value_heads: 4,
      vocab_size: 262208,
    },
    normsPerLayer: 4,
    floatNorms: true,
    headNorms: true,
  },
  gpt2: { defaults: { tie_word_embeddings: true } },
};

// The settings in some text. What surrounds the braces is dropped, such as the name that print(config) gives.
function parseConfig(text) {
  const [start, end] = [text.indexOf("{"), text.lastIndexOf("}")];
  if (start < 0) throw new Refusal("Paste the contents of a model's config.json, from its { to its }.");
  const json = text
    .slice(start, end < 0 ? undefined : end + 1)
    .replace(/\s/g, " ") // text that is copied from a web page may have other spaces than plain ones
    .replace(/: *(NaN|-?Infinity)\b/g, ": null") // Python writes these
    .replace(/, *\}/g, "}"); // left behind when the last line is deleted
  try {
    return JSON.parse(json);
  } catch (error) {
    throw new Refusal(
      `That is not JSON (${inert(error.message, 120)}). Paste the whole of config.json, as it is.`,
    );
  }
}

// A model's sizes. `linears` has the [inputs, outputs] of one layer's linear layers, apart from any experts.
// `vectors` counts the parameters that are in no such matrix, and `embeddings` those of the tables and the head.
function describeModel(given) {
  const own = given.text_config ?? given; // a model that also takes pictures
  if (!Object.hasOwn(FAMILIES, own.model_type)) {
    const found =
      own.model_type === undefined
        ? "It has no model_type"
        : `Its model_type is ${inert(own.model_type, 40)}`;
    throw new Refusal(
      `${found}. The calculator knows ${Object.keys(FAMILIES).join(", ")}. For another, choose a model of about its size.`,
    );
  }
  const family = FAMILIES[own.model_type];
  const config = { ...family.defaults, ...own };
  function size(name, otherwise) {
    const value = config[name] ?? otherwise;
    if (Number.isSafeInteger(value) && value > 0) return value;
    throw new Refusal(
      value === undefined
        ? `The config lacks ${name}.`
        : `${name} must be a positive whole number, not ${inert(JSON.stringify(value), 40)}.`,
    );
  }
  const model = own.model_type === "gpt2" ? describeGpt2(size) : describeLlama(size, config, family);
  const vocabulary = size("vocab_size");
  const embeddings = ((config.tie_word_embeddings ? 1 : 2) * vocabulary + model.positions) * model.hidden;
  const matrices =
    model.layers * (total(model.linears.map(product)) + 3 * model.experts * model.hidden * model.inner);
  return {
    ...family,
    ...model,
    vocabulary,
    embeddings,
    matrices,
    parameters: embeddings + matrices + model.vectors,
  };
}

function describeLlama(size, config, family) {
  const [hidden, layers, heads] = ["hidden_size", "num_hidden_layers", "num_attention_heads"].map((name) =>
    size(name),
  );
  const headWidth = size("head_dim", Math.floor(hidden / heads));
  const [queries, keys] = [heads * headWidth, size("num_key_value_heads", heads) * headWidth];
  const inner = size(family.expertWidth ?? "intermediate_size");
  const experts = family.expertWidth ? size("num_experts", config.num_local_experts) : 0;
  if (experts && (config.mlp_only_layers?.length || config.decoder_sparse_step > 1)) {
    throw new Refusal("Only some of its layers have experts, which the calculator doesn't cover.");
  }
  const fromHidden = (...widths) => (family.fused ? [total(widths)] : widths).map((width) => [hidden, width]);
  const attention = [...fromHidden(queries, keys, keys), [queries, hidden]];
  const mlp = experts ? [] : [...fromHidden(inner, inner), [inner, hidden]];
  const perLayer = [
    (family.normsPerLayer ?? 2) * hidden,
    family.headNorms ? 2 * headWidth : 0,
    family.inputBias || config.attention_bias ? queries + 2 * keys : 0,
    config.attention_bias ? hidden : 0,
    config.mlp_bias ? 2 * inner + hidden : 0,
    experts * hidden, // the router
  ];
  const activeExperts = experts && size("num_experts_per_tok");
  const vectors = layers * total(perLayer) + hidden;
  return {
    hidden,
    layers,
    queries,
    keys,
    inner,
    experts,
    activeExperts,
    linears: [...attention, ...mlp],
    vectors,
    positions: 0,
  };
}

function describeGpt2(size) {
  const [hidden, layers, positions] = ["n_embd", "n_layer", "n_positions"].map((name) => size(name));
  const inner = size("n_inner", 4 * hidden);
  const linears = [
    [hidden, 3 * hidden],
    [hidden, hidden],
    [hidden, inner],
    [inner, hidden],
  ];
  // Each norm has a weight and a bias, and each linear layer a bias.
  const vectors = layers * (4 * hidden + total(linears.map(([, outputs]) => outputs))) + 2 * hidden;
  return {
    hidden,
    layers,
    queries: hidden,
    keys: hidden,
    inner,
    experts: 0,
    linears,
    vectors,
    positions,
    gpt2: true,
  };
}
