// Drop a checkpoint on the page, and see what it holds and how to load it. The file stays in the browser.

const MOST_ROWS = 200;
const product = (numbers) => numbers.reduce((result, number) => result * number, 1);
// Spell out control characters, and those that change the direction of text.
const inert = (text) => String(text).slice(0, 300).replace(/\p{C}/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);
const quoted = (text) => JSON.stringify(text).replace(/\p{C}/gu, (c) => `\\U${c.codePointAt(0).toString(16).padStart(8, "0")}`);

// Note each tensor's size and the first tensor that it overlaps, and return the bytes that tensors need.
function measure(tensors) {
  let needed = 0;
  for (const [, sharing] of Map.groupBy(tensors, (tensor) => tensor.storage)) {
    const runs = [];
    for (const tensor of sharing.toSorted((a, b) => a.start - b.start)) {
      const { shape, stride, start, itemsize } = tensor;
      tensor.bytes = product(shape.filter((size, i) => stride[i] || !size)) * itemsize; // expanded dimensions are free
      if (!tensor.bytes) continue;
      const end = start + (1 + total(shape.map((size, i) => (size - 1) * stride[i]))) * itemsize;
      if (!runs.length || start >= runs.at(-1).end) runs.push({ start, end, members: [] });
      runs.at(-1).end = Math.max(runs.at(-1).end, end);
      runs.at(-1).members.push(tensor);
    }
    for (const { start, end, members } of runs) {
      const ties = Map.groupBy(members, (t) => JSON.stringify([t.start, t.shape, t.stride, t.dtype]));
      const apart = total([...ties.values()].map(([tensor]) => tensor.bytes));
      needed += Math.min(end - start, apart);
      // Columns of one matrix lie among each other, and yet share nothing.
      for (const group of apart > end - start ? [members] : ties.values()) {
        const first = sharing.find((tensor) => group.includes(tensor));
        for (const tensor of group) if (tensor !== first) tensor.shares = first.name;
      }
    }
  }
  return needed;
}

// Why torch.load refuses the file in its default safe mode, or "" if it doesn't.
function refusal({ format, names, unsafeOpcode }, allowed) {
  if (format === "torchscript") return "it is a TorchScript program, not a state dict";
  if (unsafeOpcode) return `its pickle has the opcode ${unsafeOpcode}, of a protocol that safe mode doesn't read`;
  const unknown = names.filter((name) => !allowed.includes(name));
  return unknown.length ? `it names code that safe mode doesn't allow: ${unknown.slice(0, 5).map(inert).join(", ")}` : "";
}

function loadingLine(header, path, refused, devices) {
  const quantized = header.tensors.some(({ name }) => /(^|\.)codes$/.test(name));
  if (refused || header.compressed || header.ours || quantized) return `import torchstow as stow\nstate = stow.load(${path})`;
  if (header.format === "safetensors") return `from safetensors.torch import load_file\nstate = load_file(${path})`;
  return `import torch\nstate = torch.load(${path}, mmap=True${devices.length ? ', map_location="cpu"' : ""})`;
}

function report(file, header, allowed) {
  const { tensors, storages, format, partial } = header;
  const stored = total([...storages.values()]);
  const wasted = Math.max(0, stored - measure(tensors));
  const refused = refusal(header, allowed);
  const devices = [...new Set(tensors.map((tensor) => tensor.device))].filter((device) => device !== "cpu");
  const shared = tensors.filter((tensor) => "shares" in tensor).length;
  let verdict = refused ? `will refuse it: ${refused}.` : "will open it.";
  if (format === "safetensors") verdict = "is not needed: safetensors holds no code.";
  else if (!refused && devices.length) verdict += ` It was saved on ${devices.map(inert).join(", ")}, so without that device it needs map_location.`;
  const fact = (label, ...text) => [element("dt", {}, label), element("dd", {}, ...text)];
  const line = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, inert(cell))));
  const rows = tensors.slice(0, MOST_ROWS).map((t) =>
    line("td", [t.name, t.dtype, `[${t.shape.join(", ")}]`, human(t.bytes), t.shares ?? ""]));
  return [
    element("dl", {},
      ...fact("File", `${inert(file.name)}: `, result("format", format, format), `, ${human(file.size)}`),
      ...fact("Tensors", result("tensors", tensors.length), ", of which ", result("shared", shared), " share memory with an earlier one"),
      ...fact("Memory", result("memory", stored, human(stored)), " once all are read"),
      ...(partial
        ? fact("Note", "It also holds sparse, quantized or scripted tensors, which only torchstow inspect lists.")
        : fact("Wasted", result("wasted", wasted, human(wasted)), " that no tensor uses")),
      ...fact("torch.load", result("refused", Number(Boolean(refused)), verdict))),
    element("pre", { tabindex: 0 }, loadingLine(header, quoted(file.name), refused, devices)),
    element("div", { class: "stow-table", tabindex: 0, role: "region", "aria-label": "Tensors" },
      element("table", {}, line("th", ["tensor", "dtype", "shape", "size", "shares"]), ...rows)),
    tensors.length > MOST_ROWS ? `and ${grouped(tensors.length - MOST_ROWS)} more` : "",
  ];
}

function render(root, { dtypes, allowed }) {
  const input = element("input", { type: "file" });
  const view = element("div", { "aria-live": "polite" });
  let latest;
  async function open(file) {
    if (!file) return;
    latest = file;
    let shown;
    try {
      shown = report(file, await readHeader(file, dtypes), allowed);
    } catch (error) {
      const text = error instanceof Unreadable ? error.message : "The file is damaged, or holds something that this page doesn't read. torchstow inspect says which.";
      shown = [element("p", { class: "stow-error" }, inert(text))];
    }
    if (file !== latest) return;
    view.replaceChildren(...shown);
    view.dataset.file = file.name;
  }
  input.onchange = () => open(input.files[0]);
  root.ondragover = (event) => event.preventDefault();
  root.ondrop = (event) => (event.preventDefault(), event.stopPropagation(), open(event.dataTransfer.files[0]));
  const invitation = "Drop a .pt or .safetensors file here, or choose one. Only its header is read, in your browser, and nothing is uploaded.";
  root.append(element("label", { class: "stow-drop" }, invitation, input), view);
}
