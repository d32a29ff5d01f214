// The safetensors format, and what Torchstow keeps in its metadata: see torchstow/formats/safetensors.py.

// JSON as Python writes it, in ASCII.
function asciiJson(value) {
  const escape = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value).replace(/[\u007f-\uffff]/g, escape);
}

// Python's order of strings, which is that of their code points.
function byCodePoint(a, b) {
  let at = 0;
  while (at < a.length && a[at] === b[at]) at++;
  return (a.codePointAt(at) ?? -1) - (b.codePointAt(at) ?? -1);
}

// Give each block its checksum, if they still apply: the first one is that of what the header says.
function assignChecksums(entries, blocks, metadata) {
  const names = Object.keys(entries).sort(byCodePoint);
  const [first, ...crcs] = metadata["torchstow.crc32"].match(/.{8}/g).map((digits) => parseInt(digits, 16));
  const meaning = [metadata.torchstow, names.map((name) => [name, entries[name].dtype, entries[name].shape])];
  if (crcs.length !== names.length || first !== crc32(new TextEncoder().encode(asciiJson(meaning))))
    return false;
  names.forEach((name, i) => (blocks.get(name).crc = crcs[i]));
  return true;
}

// The tree that an outline describes: see torchstow/formats/outline.py.
function joined(outline, views) {
  if (Array.isArray(outline)) return outline.map((item) => joined(item, views));
  if (outline === null || typeof outline !== "object") return outline;
  if ("tensor" in outline) return views.get(outline.tensor);
  const pairs = outline.dict ?? outline.ordered;
  if (!pairs) return joined(outline.tuple ?? null, views); // anything else holds no tensor
  return {
    pairs: pairs.map((pair) => (typeof pair === "string" ? [pair, views.get(pair)] : joined(pair, views))),
  };
}

// Gather the parts of the quantized weights that a manifest lists: see torchstow/importers/manifest.py.
function gatherWeights(tree, { weights, ties }) {
  for (const [key, { parts, ...settings }] of Object.entries(weights)) {
    if (!parts.every((part) => tree.has(`${key}.${part}`))) continue; // the rest is in another shard
    tree.set(key, {
      pairs: [...Object.entries(settings), ...parts.map((part) => [part, tree.get(`${key}.${part}`)])],
    });
    for (const part of parts) tree.delete(`${key}.${part}`);
  }
  for (const [key, owner] of Object.entries(ties)) if (tree.has(key)) tree.set(key, tree.get(owner));
}

async function readSafetensors(file, { dtypes }) {
  const size = little(await bytesOf(file, 0, 8), 0, 8);
  const { __metadata__, ...entries } = JSON.parse(Cursor.decoder.decode(await bytesOf(file, 8, size)));
  const metadata = __metadata__ ?? {};
  function typeOf(code) {
    if (Object.hasOwn(dtypes, code)) return dtypes[code];
    throw new Refusal(`It has the dtype ${code}, which this page doesn't read. ${USE_LIBRARY}`);
  }

  const [blocks, views] = [new Map(), new Map()];
  for (const [
    name,
    {
      dtype,
      shape,
      data_offsets: [begin, end],
    },
  ] of Object.entries(entries)) {
    // The file counts 4-bit values, and torch counts pairs of them.
    const sizes = dtype === "F4" ? shape.with(-1, shape.at(-1) / 2) : shape;
    blocks.set(name, { start: 8 + size + begin, bytes: end - begin, crc: null });
    views.set(name, new View(blocks.get(name), typeOf(dtype), sizes));
    if (views.get(name).bytes !== end - begin)
      throw new Damage(`the size of ${name} doesn't match its shape`);
  }
  let end = 8 + size;
  for (const block of [...blocks.values()].sort((a, b) => a.start - b.start || a.bytes - b.bytes)) {
    if (block.start !== end) throw new Damage("a tensor doesn't begin where the one before it ends");
    end += block.bytes;
  }
  if (end !== file.size) throw new Damage("its size is not what its header says");

  const ours = "torchstow" in metadata || "torchstow.crc32" in metadata;
  if (ours && !assignChecksums(entries, blocks, metadata)) {
    throw new Refusal(
      "Its header fails its checksum: it is damaged, or another program edited it. torchstow verify says which.",
    );
  }
  const layout = JSON.parse(metadata.torchstow ?? "{}");
  const places = Object.entries(layout.views ?? {});
  for (const [name, { of, dtype, shape, stride, offset }] of places) {
    if (of !== undefined) views.set(name, new View(blocks.get(of), typeOf(dtype), shape, stride, offset));
  }
  for (const [name, place] of places) if (typeof place === "string") views.set(name, views.get(place));
  for (const name of layout.buffers ?? []) views.delete(name);
  if (metadata["torchstow.manifest"]) gatherWeights(views, JSON.parse(metadata["torchstow.manifest"]));
  const tree = layout.tree ? joined(layout.tree, views) : { pairs: [...views] };
  return { format: "safetensors", tensors: tensorsIn(tree), blocks: [...blocks.values()], ours };
}
