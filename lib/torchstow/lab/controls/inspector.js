// Drop a checkpoint on the page, and see what it holds, whether it is damaged, and how to load it.
// The file stays in the browser.

const ROWS_AT_ONCE = 500;
const bytesIn = (blocks) => total(blocks.map((block) => block.bytes));

// Each format's reader gives {format, tensors, blocks}, and whatever else is worth saying of it.
async function readHeader(file, tables) {
  if (/\.(distcp|metadata)$/.test(file.name)) {
    throw new Refusal(
      "By its name, it is one part of a distributed checkpoint. Give its folder to torchstow inspect.",
    );
  }
  const start = String.fromCharCode(...(await bytesOf(file, 0, Math.min(file.size, 2048))));
  if (/^....\0{4}\s*\{/s.test(start)) return readSafetensors(file, tables);
  if (start.startsWith("PK")) return readZip(file, tables);
  if (start.startsWith("GGUF")) return readGguf(file, tables);
  if (/^.{0,20}\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19/s.test(start))
    return readLegacy(file, tables);
  if (!start) throw new Damage("it is empty");
  if (/^\0+$/.test(start)) throw new Damage("it begins with zeros, as an incomplete download does");
  if (/^\s*[{[]/.test(start))
    throw new Refusal("The file is JSON. If it is a shard index, choose one of the shards that it lists.");
  const other = tables.otherFiles.find(([pattern, flags]) =>
    new RegExp(`^(?:${pattern})`, flags).test(start),
  );
  throw new Refusal(
    `The file is ${other?.[2] ?? "not a PyTorch, safetensors or GGUF file, or its start is damaged."}`,
  );
}

// Check the data against its checksums, with a bar in `place`. Gives {status, text}, where the status is
// "good", "damaged", "unverifiable" as in stow.verify, or "unchecked".
async function checkData(file, header, place, stopper) {
  const summed = [...header.blocks, ...(header.otherBlocks ?? [])].filter((block) => block.crc !== null);
  const bar = element("progress", { max: bytesIn(summed) || 1, value: 0, "aria-label": "Data checked" });
  place.replaceChildren(
    "Not checked yet. ",
    bar,
    " ",
    button("Stop", () => stopper.abort()),
  );
  let damaged;
  try {
    damaged = new Set(await damagedBlocks(file, summed, (bytes) => (bar.value += bytes), stopper.signal));
  } catch (error) {
    if (error instanceof Damage) return { status: "damaged", text: error.message };
    const why = stopper.signal.aborted ? "you stopped the check" : "the file changed, or could not be read";
    return { status: "unchecked", text: `Not checked: ${why}. It may be damaged.` };
  }
  if (damaged.size) {
    const hit = header.tensors.filter((tensor) => tensor.views.some((view) => damaged.has(view.block)));
    for (const tensor of hit) tensor.damaged = true;
    const names = listing(hit.map((tensor) => tensor.name || "the tensor")) || "a part that no tensor uses";
    return { status: "damaged", text: new Damage(`the checksum fails for ${names}`).message };
  }
  if (bytesIn(header.blocks.filter((block) => block.crc === null))) {
    return {
      status: "unverifiable",
      text: "Not checked: the file has no checksums, so damage to its values would not show.",
    };
  }
  return { status: "good", text: `Good: all ${human(bytesIn(header.blocks))} match their checksums.` };
}

function codeBlock(code) {
  const block = element("pre", { tabindex: 0 }, code);
  const copy = button("Copy", async () => {
    getSelection().selectAllChildren(block); // a page that is not served securely has no clipboard
    await navigator.clipboard?.writeText(code);
    copy.textContent = navigator.clipboard ? "Copied" : "Selected";
  });
  return element("div", { class: "stow-code" }, block, copy);
}

function tensorRow({ name, dtype, shape, bytes, kind, shares, damaged }) {
  const notes = [damaged && "damaged", kind, shares !== undefined && `shares ${shares}`].filter(Boolean);
  const cells = [name, dtype, `[${shape.join(", ")}]`, human(bytes), notes.join("; ")];
  return element("tr", {}, ...cells.map((cell) => element("td", {}, inert(cell))));
}

// The list of tensors, under a box that narrows it. `redraw` shows what has been learnt of them since.
function tensorTable(tensors) {
  const [filter, body] = [textField("filter", "names that have", ""), element("tbody")];
  let most = ROWS_AT_ONCE;
  const more = button("", () => {
    most *= 2;
    redraw();
  });
  function redraw() {
    const wanted = filter.read().trim().toLowerCase();
    const matching = tensors.filter((tensor) => tensor.name.toLowerCase().includes(wanted));
    body.replaceChildren(...matching.slice(0, most).map(tensorRow));
    more.textContent = `Show more: ${grouped(matching.length - most)} are left`;
    more.hidden = matching.length <= most;
  }
  redraw();
  const headings = ["tensor", "dtype", "shape", "size", "notes"].map((text) => element("th", {}, text));
  const table = element("table", {}, element("thead", {}, element("tr", {}, ...headings)), body);
  const region = element(
    "div",
    { class: "stow-table stow-tensors", tabindex: 0, role: "region", "aria-label": "Tensors" },
    table,
  );
  return { nodes: [form([filter], redraw), region, more], redraw };
}

// Show what the header says at once, and the rest when the data has been checked.
async function inspect(file, tables, view, stopper) {
  const header = await readHeader(file, tables);
  stopper.signal.throwIfAborted();
  const { format, tensors, blocks, architecture } = header;
  const memory = bytesIn([...new Set(tensors.flatMap((tensor) => tensor.views.map((view) => view.block)))]);
  const wasted = Math.max(0, bytesIn(blocks) - measure(tensors));
  const shared = tensors.filter((tensor) => tensor.shares !== undefined).length;
  const [data, verdict, code, table] = [
    element("span"),
    element("span"),
    element("div"),
    tensorTable(tensors),
  ];
  const fact = (label, ...text) => [element("dt", {}, label), element("dd", {}, ...text)];
  const facts = [
    fact("File", `${inert(file.name)}: `, result("format", format, format), `, ${human(file.size)}`),
    architecture ? fact("Model", inert(architecture)) : [],
    fact("Data", data),
    fact(
      "Tensors",
      result("tensors", tensors.length),
      ", of which ",
      result("shared", shared),
      " share memory with an earlier one",
    ),
    fact("Memory", result("memory", memory, human(memory)), " once all are read, as they are stored"),
    fact("Wasted", result("wasted", wasted, human(wasted)), " that no tensor uses"),
    fact("torch.load", verdict),
    ...remarks(file.name, header).map((text) => fact("Note", text)),
  ];
  view.replaceChildren(
    element("div", { "aria-live": "polite" }, element("dl", {}, ...facts.flat())),
    code,
    ...table.nodes,
  );

  function advise(status) {
    const { refused, text } = torchVerdict(header, tables.allowed, status);
    const lines = loadingCode(file.name, header, tables.allowed, status);
    verdict.replaceChildren(result("refused", refused, text));
    code.replaceChildren(lines && codeBlock(lines));
  }
  advise("unchecked");
  const { status, text } = await checkData(file, header, data, stopper);
  data.replaceChildren(result("data", status, inert(text, 2000)));
  data.classList.toggle("stow-error", status === "damaged");
  advise(status);
  if (status === "damaged") table.redraw();
}

function render(root, tables) {
  const input = element("input", { type: "file" });
  let view = element("div");
  let stopper;

  async function open(file) {
    if (!file) return;
    stopper?.abort();
    stopper = new AbortController();
    // Each file has a view of its own, so that a late word on an earlier file shows nowhere.
    const own = element("div", {}, note(`Reading ${inert(file.name)}…`));
    view.replaceWith(own);
    view = own;
    try {
      await inspect(file, tables, own, stopper);
    } catch (error) {
      const unknown =
        "The file is damaged, or holds something that this page doesn't read. torchstow inspect says which.";
      const why = error instanceof Refusal ? error.message : unknown;
      own.replaceChildren(element("div", { role: "alert" }, warning(`${inert(file.name)}: ${inert(why)}`)));
    }
    own.dataset.file = file.name;
  }

  input.onchange = () => {
    open(input.files[0]);
    input.value = ""; // or choosing the same path again, after the file has changed, would be no change
  };
  root.ondragover = (event) => event.preventDefault();
  root.ondrop = (event) => {
    event.preventDefault();
    event.stopPropagation();
    open(event.dataTransfer.files[0]);
  };
  const invitation =
    "Drop a .pt, .safetensors or .gguf file here, or choose one. It is read in your browser, and nothing is uploaded.";
  root.append(element("label", { class: "stow-drop" }, invitation, input), view);
}
