// Reads the header of a .pt or safetensors file, and none of its tensor data.
// Each reader gives {format, tensors, storages, ...}: a tensor is a window on one of the storages.

const MOST_HEADER = 100e6;
const MOST_NODES = 2e6;
const damaged = (why) => new Unreadable(`The file is damaged: ${why}. Download or copy it again.`);
const rowMajor = (shape) => shape.map((_, i) => shape.slice(i + 1).reduce((step, size) => step * Math.max(size, 1), 1));

async function bytesOf(file, start, count) {
  if (!(start >= 0 && start + count <= file.size)) throw damaged("it is cut short");
  if (count > MOST_HEADER) throw new Unreadable("Its header is over 100 MB, too large for this page. Use torchstow inspect.");
  return new Uint8Array(await file.slice(start, start + count).arrayBuffer());
}

// The little-endian number of `size` bytes at `at`.
const little = (bytes, at, size) => bytes.subarray(at, at + size).reduceRight((sum, byte) => 256 * sum + byte, 0);

async function zipRecords(file) {
  const tail = await bytesOf(file, Math.max(0, file.size - 66000), Math.min(file.size, 66000));
  const end = tail.findLastIndex((_, at) => little(tail, at, 4) === 0x06054b50);
  if (end < 0) throw damaged("it is cut short, before the zip directory that should end it");
  let [size, start] = [little(tail, end + 12, 4), little(tail, end + 16, 4)];
  if (end >= 20 && little(tail, end - 20, 4) === 0x07064b50) {
    const wide = await bytesOf(file, little(tail, end - 12, 8), 56);
    [size, start] = [little(wide, 40, 8), little(wide, 48, 8)];
  }
  const directory = await bytesOf(file, start, size);
  const records = new Map();
  for (let at = 0; at < size; ) {
    const field = (offset, width) => little(directory, at + offset, width);
    if (field(0, 4) !== 0x02014b50) throw damaged("its zip directory is malformed");
    const [nameEnd, extraEnd] = [46 + field(28, 2), 46 + field(28, 2) + field(30, 2)];
    // A field that overflowed 32 bits is repeated, in this order, in the extra block that has the tag 1.
    let wide = nameEnd;
    while (wide < extraEnd && field(wide, 2) !== 1) wide += 4 + field(wide + 2, 2);
    const [bytes, stored, header] = [24, 20, 42].map((offset) => (field(offset, 4) === 0xffffffff ? field((wide += 8) - 4, 8) : field(offset, 4)));
    const name = new TextDecoder().decode(directory.subarray(at + 46, at + nameEnd));
    records.set(name, { bytes, stored, header, method: field(10, 2), crc: field(16, 4) });
    at += extraEnd + field(32, 2);
  }
  return records;
}

const CRC_TABLE = range(256).map((n) => range(8).reduce((c) => (c & 1 ? 0xedb88320 ^ (c >>> 1) : c >>> 1), n));
const crc32 = (bytes) => ~bytes.reduce((crc, byte) => CRC_TABLE[(crc ^ byte) & 255] ^ (crc >>> 8), -1) >>> 0;

async function contents(file, record) {
  if (record.bytes > MOST_HEADER) throw new Unreadable("Its pickle is over 100 MB, too large for this page.");
  const local = await bytesOf(file, record.header, 30);
  let bytes = await bytesOf(file, record.header + 30 + little(local, 26, 2) + little(local, 28, 2), record.stored);
  if (record.method) {
    // Into a buffer of the size that was promised, so that a file can't inflate without end.
    const reader = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate-raw")).getReader();
    bytes = new Uint8Array(record.bytes);
    for (let at = 0, piece; (piece = (await reader.read()).value); at += piece.length) bytes.set(piece, at);
  }
  if (record.crc && crc32(bytes) !== record.crc) throw damaged("its pickle fails its checksum");
  return bytes;
}

// The children of a pickled value, with the keys that stow.load gives them.
function childrenOf(node) {
  if (Array.isArray(node)) return node.map((child, i) => [i, child]);
  const attributes = new Map(node.state?.pairs);
  if (attributes.has("_modules")) { // a whole module stands for its state dict
    const unsaved = attributes.get("_non_persistent_buffers_set");
    const skipped = unsaved?.args?.[0] ?? unsaved ?? [];
    return ["_parameters", "_buffers", "_modules"].flatMap((part) => attributes.get(part)?.pairs ?? []).filter(([key]) => !skipped.includes(key));
  }
  if (node.pairs?.length) return node.pairs;
  return node.items?.length ? childrenOf(node.items) : [...attributes];
}

async function readZip(file, dtypes) {
  const records = await zipRecords(file);
  const main = [...records.keys()].filter((name) => /(^|\/)data\.pkl$/.test(name)).sort((a, b) => a.length - b.length)[0];
  if (!main) throw new Unreadable("It is a zip archive, but no PyTorch checkpoint: it has no data.pkl. If a checkpoint is inside, unzip it.");
  const prefix = main.slice(0, -"data.pkl".length);
  const { tree, names, unsafeOpcode } = unpickle(await contents(file, records.get(main)));
  const storages = new Map([...records].filter(([name]) => name.startsWith(`${prefix}data/`) && !name.endsWith("/")).map(([name, record]) => [name, record.bytes]));
  const [tensors, above] = [[], new Set()];
  let [visited, unusual] = [0, false];
  function visit(node, path) {
    if (node === null || typeof node !== "object" || ArrayBuffer.isView(node) || above.has(node)) return;
    if (++visited > MOST_NODES || above.size > 200) throw new Unreadable("Its tree is too large or too deep for this page.");
    const rebuilt = (node.args && node.name?.match(/^torch\.\w+\._rebuild_(\w+)$/)?.[1]) || "";
    if (/^tensor(_v\d)?$/.test(rebuilt)) {
      const [{ storage: [, kind, key, device] }, offset, shape, stride] = node.args;
      const [dtype, itemsize] = dtypes[(rebuilt === "tensor_v3" ? node.args[6] : kind).name];
      if (!storages.has(`${prefix}data/${key}`)) throw damaged("one of its storages is missing");
      tensors.push({ name: path.join("."), dtype, itemsize, shape, stride, start: offset * itemsize, storage: `${prefix}data/${key}`, device });
      return;
    }
    above.add(node);
    if (rebuilt.startsWith("parameter")) visit(node.args[0], path);
    else if (rebuilt.startsWith("from_type")) visit({ name: node.args[0].name, args: node.args[2] }, path);
    else if (rebuilt) unusual = true;
    else for (const [key, child] of childrenOf(node)) visit(child, [...path, key]);
    above.delete(node);
  }
  visit(tree, []);
  const scripted = records.has(`${prefix}constants.pkl`);
  const compressed = [...records].some(([name, record]) => storages.has(name) && record.method);
  return { format: scripted ? "torchscript" : "zip", tensors, storages, names, unsafeOpcode, compressed, partial: unusual || scripted };
}

async function readSafetensors(file, size, dtypes) {
  const { __metadata__: metadata, ...entries } = JSON.parse(new TextDecoder().decode(await bytesOf(file, 8, size)));
  const storages = new Map(Object.entries(entries).map(([name, { data_offsets: [begin, end] }]) => [name, end - begin]));
  if (8 + size + total([...storages.values()]) !== file.size) throw damaged("its size is not what its header says");
  // Torchstow notes ties and views in the metadata, which the format itself can't hold.
  const { views = {}, buffers = [] } = JSON.parse(metadata?.torchstow ?? "{}");
  const tensors = new Map();
  const add = (name, storage, { dtype: code, shape, stride = rowMajor(shape), offset = 0 }) => {
    if (!Object.hasOwn(dtypes, code)) throw new Unreadable(`It has the dtype ${code}, which this page doesn't read. Use torchstow inspect.`);
    const [dtype, itemsize] = dtypes[code];
    tensors.set(name, { name, dtype, itemsize, shape, stride, start: offset * itemsize, storage, device: "cpu" });
  };
  for (const [name, entry] of Object.entries(entries)) if (!buffers.includes(name)) add(name, name, entry);
  for (const [name, view] of Object.entries(views)) if (view.of) add(name, view.of, view);
  for (const [name, view] of Object.entries(views)) if (!view.of) tensors.set(name, { ...tensors.get(view), name });
  return { format: "safetensors", tensors: [...tensors.values()], storages, names: [], ours: Boolean(metadata?.torchstow) };
}

const OTHER_FILES = [
  [/^version https:\/\/git-lfs/, "a Git LFS pointer, not the weights that it points to. Run git lfs pull."],
  [/^\s*</, "a web page, probably one that came in place of the download."],
  [/^\s*[{[]/, "JSON. If it is a shard index, choose one of the shards that it lists."],
  [/^\x80[\x02-\x05]\x8a\x0a/, "in PyTorch's format from before 1.6, which this page doesn't read. torchstow inspect does."],
  [/^\x80[\x02-\x05]/, "a plain pickle, not a PyTorch checkpoint."],
  [/^GGUF/, "a GGUF model for llama.cpp, not a PyTorch checkpoint."],
  [/^\x1f\x8b/, "compressed with gzip. Unpack it first."],
  [/^$/, "empty."],
  [/^/, "neither a PyTorch zip checkpoint nor safetensors."],
];

async function readHeader(file, dtypes) {
  const head = await bytesOf(file, 0, Math.min(file.size, 64));
  const text = String.fromCharCode(...head);
  if (/^....\0{4}\s*\{/s.test(text)) return readSafetensors(file, little(head, 0, 8), dtypes);
  if (text.startsWith("PK")) return readZip(file, dtypes);
  throw new Unreadable(`The file is ${OTHER_FILES.find(([pattern]) => pattern.test(text))[1]}`);
}
