// The tensors in a checkpoint's tree, and the memory that they share. A tree is made of pickle.js's records.

const MOST_NODES = 2e6;
const MOST_DEPTH = 200;
const QUANTIZED_MARKER = "torchstow.intx";

// A dense tensor: a view of a block of the file, from `offset` values into it.
class View {
  constructor(block, [dtype, itemsize], shape, stride = rowMajor(shape), offset = 0) {
    Object.assign(this, { block, dtype, shape, stride, start: offset * itemsize });
    // An expanded dimension has the stride 0, and takes no memory.
    this.bytes = product(shape.filter((size, i) => stride[i] || !size)) * itemsize;
    this.end = this.start + (1 + total(shape.map((size, i) => (size - 1) * stride[i]))) * itemsize;
    if (this.bytes && !(this.end <= block.bytes)) throw new Damage("a tensor lies outside its storage");
  }
}

function rowMajor(shape) {
  return shape.map((_, i) => product(shape.slice(i + 1).map((size) => Math.max(size, 1))));
}

const fieldsOf = (node) => new Map(node?.pairs);

// A whole module stands for its state dict.
function membersOf(attributes) {
  const unsaved = attributes.get("_non_persistent_buffers_set");
  const skipped = unsaved?.args?.[0] ?? unsaved ?? [];
  const members = ["_parameters", "_buffers", "_modules"].flatMap(
    (part) => attributes.get(part)?.pairs ?? [],
  );
  return members.filter(([key]) => !skipped.includes(key));
}

// The children of a node, as [key, child].
function childrenOf(node) {
  if (Array.isArray(node)) return [...node.entries()];
  const attributes = fieldsOf(node.state);
  if (attributes.has("_modules")) return membersOf(attributes);
  if (node.pairs?.length) return node.pairs;
  if (node.items?.length) return childrenOf(node.items);
  if (node.name?.endsWith("collections.OrderedDict")) return node.args?.[0] ?? []; // as Python 2 wrote it
  if (node.state?.pairs) return [...attributes];
  return Object.entries({ args: node.args, state: node.state });
}

// A weight that Torchstow quantized is saved as a dict of its parts and settings.
function quantizedWeight(node) {
  if (!node.pairs?.some(([key]) => key === QUANTIZED_MARKER)) return undefined;
  const fields = fieldsOf(node);
  const grouping = fields.get("group_size") ? `group ${fields.get("group_size")}` : "per channel";
  const kind = `${fields.get("bits")}-bit, ${grouping}${fields.get("input_scales") ? ", rotated" : ""}`;
  return {
    dtype: fields.get("dtype"),
    shape: fields.get("shape"),
    kind,
    ours: true,
    parts: [...fields.values()],
  };
}

// Each tensor of a tree, as {name, dtype, shape, kind, views}. `recognise` may give a node as a View, or as
// {dtype, shape, kind, parts} if it is made of other tensors, or as another node to look at in its place.
function tensorsIn(tree, recognise = (node) => node) {
  const above = new Set();
  let visited = 0;

  function* visit(original, path) {
    if (
      original === null ||
      typeof original !== "object" ||
      ArrayBuffer.isView(original) ||
      above.has(original)
    )
      return;
    if (++visited > MOST_NODES || above.size > MOST_DEPTH) {
      throw new Refusal(`Its tree is too large or too deep for this page. ${USE_LIBRARY}`);
    }
    above.add(original);
    const recognised = recognise(original);
    const node = quantizedWeight(recognised) ?? recognised;
    const name = path.join(".");
    if (node instanceof View) yield { name, dtype: node.dtype, shape: node.shape, views: [node] };
    else if (node.parts)
      yield { ...node, name, views: [...visit(node.parts, [])].flatMap((part) => part.views) };
    else for (const [key, child] of childrenOf(node)) yield* visit(child, [...path, key]);
    above.delete(original);
  }
  return [...visit(tree, [])];
}

// The views of one block, in runs that overlap. Each run is {start, end, views}.
function runsOf(views) {
  const runs = [];
  for (const view of views.toSorted((a, b) => a.start - b.start)) {
    if (!runs.length || view.start >= runs.at(-1).end)
      runs.push({ start: view.start, end: view.end, views: [] });
    runs.at(-1).end = Math.max(runs.at(-1).end, view.end);
    runs.at(-1).views.push(view);
  }
  return runs;
}

// Note in each tensor its `bytes`, and the first one that it `shares` memory with. Gives the bytes that all need.
function measure(tensors) {
  const groupOf = new Map(); // for each view, those that it shares memory with
  const views = tensors.flatMap((tensor) => tensor.views).filter((view) => view.bytes);
  let needed = 0;
  for (const run of [...Map.groupBy(views, (view) => view.block).values()].flatMap(runsOf)) {
    const ties = [
      ...Map.groupBy(run.views, (v) => JSON.stringify([v.start, v.shape, v.stride, v.dtype])).values(),
    ];
    const [together, apart] = [run.end - run.start, total(ties.map(([view]) => view.bytes))];
    needed += Math.min(together, apart);
    // Columns of one matrix lie among each other, and yet share nothing.
    for (const group of apart > together ? [run.views] : ties)
      for (const view of group) groupOf.set(view, group);
  }
  const owners = new Map();
  for (const tensor of tensors) {
    const groups = tensor.views.map((view) => groupOf.get(view)).filter(Boolean);
    tensor.bytes = total(tensor.views.map((view) => view.bytes));
    tensor.shares = owners.get(groups.find((group) => owners.has(group)));
    for (const group of groups) if (!owners.has(group)) owners.set(group, tensor.name);
  }
  return needed;
}
