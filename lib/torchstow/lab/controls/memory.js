// The memory calculator: will a model fit, to load, to generate with, or to train?

const OWN_MODEL = "your config.json";
// Past this share of the memory, the allocator's gaps and the runtime's own needs may not fit beside it.
const COMFORTABLE = 0.85;
// Each job's formula, and the inputs that matter to it.
const JOBS = {
  load: { label: "load", formula: loading, inputs: ["precision", "way", "ranks"] },
  generate: { label: "generate", formula: generating, inputs: ["precision", "length", "batch"] },
  lora: {
    label: "fine-tune with LoRA",
    formula: lora,
    inputs: ["precision", "length", "batch", "rank", "checkpointing"],
  },
  train: {
    label: "train all weights",
    formula: training,
    inputs: ["training", "length", "batch", "checkpointing"],
  },
};
const ALWAYS = ["model", "job", "memory"];

const powersOfTwo = (from, to) => range(to - from + 1).map((i) => 2 ** (from + i));
const named = (names) => Object.fromEntries(names.map((name) => [name, name]));

function calculatorInputs(presets) {
  const { mixed, bfloat16, float32 } = PRECISIONS;
  return {
    model: menu("model", "model", named([...Object.keys(presets), OWN_MODEL])),
    job: menu(
      "job",
      "job",
      Object.fromEntries(Object.entries(JOBS).map(([name, { label }]) => [label, name])),
    ),
    config: textField("config", "config.json", "", { rows: 7, maxlength: 1e6 }),
    precision: menu(
      "precision",
      "weights",
      Object.fromEntries(Object.entries(PRECISIONS).filter(([name]) => name !== "mixed")),
    ),
    training: menu("training", "precision", { "mixed (autocast)": mixed, bfloat16, float32 }),
    memory: slider(
      "memory",
      "you have",
      [2, 4, 6, 8, 12, 16, 24, 32, 40, 48, 64, 80, 96, 128, 141, 192, 256, 512],
      16,
      (n) => `${n} GB`,
    ),
    way: menu("way", "way of loading", named(Object.keys(WAYS))),
    ranks: slider("ranks", "ranks on one host", [1, 2, 4, 8], 1),
    length: slider("length", "tokens in a text", powersOfTwo(6, 17), 2048, grouped),
    batch: slider("batch", "texts at once", powersOfTwo(0, 7), 1),
    rank: slider("rank", "LoRA rank", powersOfTwo(2, 8), 16),
    checkpointing: checkbox("checkpointing", "gradient checkpointing"),
  };
}

// What would shrink the largest part.
function hint(job, parts, precision, { checkpointing, way }) {
  if (job === "load" && /^(build|the same)/.test(way))
    return "Try a way of loading that doesn't build the model in float32 first.";
  const largest = Object.keys(parts).reduce((a, b) => (parts[b] > parts[a] ? b : a));
  if (largest === "activations" && job !== "generate" && !checkpointing) return "Try gradient checkpointing.";
  if (largest === "activations" || largest === "key-value cache")
    return "Try fewer texts at once, or shorter ones.";
  if (job === "train") return "Try LoRA.";
  return precision.bits === 4 ? "Try a smaller model." : "Try weights of fewer bits.";
}

function verdict(needed, available, remedy) {
  const peak = ["It needs about ", result("peak", needed, human(needed)), ` of your ${available / 1e9} GB.`];
  if (needed <= COMFORTABLE * available) return [result("fits", 1, "It fits."), " ", ...peak];
  if (needed <= available)
    return [
      result("fits", 0.5, "It may just fit."),
      " ",
      ...peak,
      ` That leaves little for anything else. ${remedy}`,
    ];
  return [result("fits", 0, "It won't fit."), " ", ...peak, ` ${remedy}`];
}

function barRow(text, lengths, longest, chosen = false) {
  const parts = Object.entries(lengths).map(([kind, bytes]) =>
    element("span", { class: kind, style: `width:${(100 * bytes) / longest}%` }),
  );
  return element(
    "div",
    { class: chosen ? "stow-row stow-chosen" : "stow-row" },
    ...text,
    element("div", { class: "stow-bar" }, ...parts),
  );
}

function partBars(parts, available) {
  const longest = Math.max(available, ...Object.values(parts));
  return Object.entries(parts).map(([name, bytes]) =>
    barRow([`${name}: `, result(name, bytes, human(bytes))], { "stow-used": bytes }, longest),
  );
}

// Every way of loading, beside the chosen one.
function wayBars(model, precision, settings) {
  const ways = Object.keys(WAYS).filter((way) => !(precision.bits && way.endsWith("sharded")));
  const costs = ways.map((way) => ({ way, ...loading(model, precision, { ...settings, way }) }));
  const longest = Math.max(...costs.map(({ allocated, mapped }) => allocated + mapped));
  const rows = costs.map(({ way, allocated, mapped }) => {
    const chosen = way === settings.way;
    const text = [allocated && `${human(allocated)} allocated`, mapped && `${human(mapped)} mapped`]
      .filter(Boolean)
      .join(" + ");
    return barRow(
      [`${way}: `, chosen ? result("mapped", mapped, text) : text],
      { "stow-waste": allocated, "stow-used": mapped },
      longest,
      chosen,
    );
  });
  return [
    ...rows,
    note(
      "A rank is one process of a job, and the bars are for the whole host. A model is built in float32 unless you say otherwise.",
    ),
  ];
}

function calculate(config, chosen) {
  const { job } = chosen;
  const model = describeModel(config);
  const precision = job === "train" ? chosen.training : chosen.precision;
  const settings = { ...chosen, tokens: chosen.length * chosen.batch };
  const parts = JOBS[job].formula(model, precision, settings);
  const [needed, available] = [total(Object.values(parts)) - (parts.mapped ?? 0), chosen.memory * 1e9];
  const file = weightBytes(model, precision);
  const paged = parts.mapped && needed + parts.mapped > available;
  const longest = model.positions || config.max_position_embeddings;
  return [
    element(
      "p",
      { class: "stow-verdict" },
      ...verdict(needed, available, hint(job, parts, precision, settings)),
    ),
    paged
      ? warning(
          "The mapped file doesn't fit as well, so each pass over the weights reads them from the disk again.",
        )
      : "",
    ...(job === "load" ? wayBars(model, precision, settings) : partBars(parts, available)),
    note(
      "The model has ",
      result("parameters", model.parameters),
      " parameters, and their file is ",
      result("file", file, human(file)),
      ".",
      config.text_config ? " Only its language model is counted." : "",
      config.quantization_config
        ? " Its config says that it is quantized, so choose its bits under “weights”."
        : "",
      job !== "load" && chosen.length > longest
        ? ` It was made for texts of at most ${grouped(longest)} tokens.`
        : "",
    ),
  ];
}

function render(root, { presets, job, model }) {
  const inputs = calculatorInputs(presets);
  inputs.job.set(job);
  inputs.model.set(model);
  follow(root, Object.values(inputs), () => {
    const chosen = Object.fromEntries(Object.entries(inputs).map(([name, input]) => [name, input.read()]));
    const pasted = chosen.model === OWN_MODEL;
    const shown = [...ALWAYS, ...JOBS[chosen.job].inputs, pasted && "config"];
    for (const [name, input] of Object.entries(inputs)) input.node.hidden = !shown.includes(name);
    return calculate(pasted ? parseConfig(chosen.config) : presets[chosen.model], chosen);
  });
}
