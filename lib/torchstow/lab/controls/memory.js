// The memory that loading a model's weights takes, and the size of its file.

// For each way, what one process allocates and what it maps: given the file's bytes, those of the model
// in float32, and the number of ranks.
const WAYS = {
  "build, then load_state_dict": (file, built) => [built + file, 0],
  "the same, with mmap=True": (file, built) => [built, file],
  "meta and assign, no mmap": (file) => [file, 0],
  "stow.load_model": (file) => [file, 0],
  "stow.load_model, with mmap=True": (file) => [0, file],
  "stow.load_model, sharded": (file, built, ranks) => [file / ranks, 0],
};

function render(root) {
  const sizes = [135e6, 1e9, 3e9, 8e9, 32e9, 70e9, 405e9];
  const count = slider("parameters", "parameters", sizes, 8e9, (n) => (n < 1e9 ? `${n / 1e6} million` : `${n / 1e9} billion`));
  // A quantized weight also pays half a bit for its share of a scale.
  const bits = menu("dtype", "file holds", { bfloat16: 16, float32: 32, "8-bit weights": 8.5, "4-bit weights": 4.5 });
  const way = menu("way", "way of loading", Object.fromEntries(Object.keys(WAYS).map((name) => [name, name])));
  const ranks = slider("ranks", "ranks on one host", [1, 2, 4, 8], 1);
  follow(root, [count, bits, way, ranks], () => {
    const file = (count.read() * bits.read()) / 8;
    const cost = (name) => WAYS[name](file, 4 * count.read(), ranks.read());
    const onHost = (name) => [ranks.read() * cost(name)[0], cost(name)[1]]; // the ranks share mapped pages
    const possible = (name) => bits.read() >= 16 || !name.endsWith("sharded");
    const names = Object.keys(WAYS).filter(possible);
    const longest = Math.max(...names.map((name) => total(onHost(name))));
    const bars = names.map((name) => {
      const [own, mapped] = onHost(name);
      const part = (bytes, kind) => element("span", { class: kind, style: `width:${(100 * bytes) / longest}%` });
      const text = [own && `${human(own)} allocated`, mapped && `${human(mapped)} mapped`].filter(Boolean).join(" + ");
      return element("div", { class: name === way.read() ? "stow-row stow-chosen" : "stow-row" }, `${name}: ${text}`,
        element("div", { class: "stow-bar" }, part(own, "stow-waste"), part(mapped, "stow-used")));
    });
    const size = element("p", {}, "The file is ", result("file", file, human(file)), ". ");
    if (possible(way.read())) {
      const [own, mapped] = onHost(way.read());
      const each = own / ranks.read();
      size.append("Peak allocation: ", result("rank", each, human(each)), " for each rank, and ", result("host", own, human(own)),
        " for the host. Mapped pages, which ranks share and the system can drop: ", result("mapped", mapped, human(mapped)), ".");
    } else size.append("Quantized weights can't be sharded.");
    return [size, ...bars, element("p", { class: "stow-note" }, "A rank is one process of a job. Bars are for the whole host, and count weights only. A model is taken to be built in float32, as PyTorch does by default.")];
  });
}
