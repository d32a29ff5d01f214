// PyTorch's own files: the zip format since 1.6, TorchScript archives, and the format before them.

// For tensorsIn: what each call that rebuilds a tensor stands for. A storage is {block, type, offset}.
function recogniser(dtypes) {
  const dtypeName = (node) => dtypes[node.name][0];
  const dense = (storage, offset, shape, stride, type = storage.type) =>
    new View(storage.block, type, shape, stride, storage.offset + offset);
  const whole = ({ block, type }) => new View(block, type, [Math.floor(block.bytes / type[1])]);
  const like = (tensor, kind, parts, shape = tensor.shape) => ({ dtype: tensor.dtype, shape, kind, parts });

  function sparse(_layout, parts) {
    const at = parts.findIndex((part) => part?.name === "torch.Size" || Array.isArray(part));
    return like(recognise(parts[at - 1]), "sparse", parts, parts[at].args?.[0] ?? parts[at]);
  }
  function quantized(storage, offset, shape, stride, scaling) {
    const severalToAByte = /x\d$/.test(storage.type[0]);
    const codes = severalToAByte ? whole(storage) : dense(storage, offset, shape, stride);
    return like(codes, "quantized", [codes, scaling], shape);
  }
  function subclass(rebuild, _type, args, state) {
    const tensor = recognise({ name: rebuild.name, args });
    return tensor.wraps ? { ...tensor, parts: [state] } : tensor;
  }
  const rebuilders = {
    tensor: dense,
    tensor_v2: (storage, offset, shape, stride) => dense(storage, offset, shape, stride),
    tensor_v3: (storage, offset, shape, stride, _grad, _hooks, dtype) =>
      dense(storage, offset, shape, stride, dtypes[dtype.name]),
    parameter: (data) => recognise(data),
    parameter_with_state: (data) => recognise(data),
    device_tensor_from_cpu_tensor: (data) => recognise(data),
    from_type: subclass,
    from_type_v2: subclass,
    wrapper_subclass: (type, dtype, shape) => ({
      dtype: dtypeName(dtype),
      shape: shape.args?.[0] ?? shape,
      kind: type.name.split(".").at(-1),
      wraps: true,
      parts: [],
    }),
    meta_tensor_no_storage: (dtype, shape) => ({ dtype: dtypeName(dtype), shape, kind: "meta", parts: [] }),
    sparse_tensor: sparse,
    sparse_csr_tensor: sparse,
    qtensor: quantized,
    nested_tensor: (...parts) => like(recognise(parts[0]), "nested", parts),
    njt: (fields) => like(recognise(fieldsOf(fields).get("values")), "jagged", [fields]),
  };

  function recognise(node) {
    if (node.type) return like(whole(node), "storage", [whole(node)]);
    if (!node.args) return node;
    if (node.name === "torchstow.quant.stored.decode") return node.args[0];
    if (node.name?.startsWith("torch.jit._pickle.")) return node.args[0]; // a list or dict, with its static type
    if (Array.isArray(node.state)) {
      // Before torch 0.4, a tensor was pickled as its class and its state.
      if (/^torch\.(cuda\.)?[A-Z]\w+Tensor$/.test(node.name)) return dense(...node.state);
      if (/^torch\..*\.(Parameter|Variable)$/.test(node.name))
        return recognise(node.args[0] ?? node.state[0]);
    }
    const rebuilt = node.name?.match(/^torch\..*\._rebuild_(\w+)$/)?.[1];
    return Object.hasOwn(rebuilders, rebuilt) ? rebuilders[rebuilt](...node.args) : node;
  }
  return recognise;
}

// The dtype and item size of a class of storage. An untyped one holds bytes.
const storageType = (dtypes, { name }) => dtypes[name.replace("torch.cuda.", "torch.")] ?? ["uint8", 1];

// What a zip is that has no checkpoint's pickle.
function otherZip(names) {
  if (names.some((name) => /\/archive_format$|serialized_exported_program\.json$/.test(name))) {
    return "It is a torch.export program, not a checkpoint. Open it with torch.export.load, if you trust its author.";
  }
  if (names.some((name) => name.endsWith("/.data/extern_modules")))
    return "It is a torch.package archive. Ask its author for a state dict.";
  if (names.length && names.every((name) => name.endsWith(".npy"))) {
    return "It is a NumPy .npz archive, not a PyTorch checkpoint. Open it with numpy.load.";
  }
  if (names.some((name) => name.endsWith("/data/0")))
    return "It looks like a checkpoint but has no data.pkl. Download or copy it again.";
  return "It is an ordinary zip archive. Unzip it, and open the checkpoint inside.";
}

// torch.load looks for everything in the folder of the first record, which zipping it again may have changed.
function isLaidOutForTorch(names, prefix) {
  const hasVersion = names.includes(`${prefix}version`) || names.includes(`${prefix}.data/version`);
  return hasVersion && /^[^/]+\/$/.test(prefix) && names[0].startsWith(prefix);
}

async function readZip(file, { dtypes }) {
  const records = await zipRecords(file);
  const names = [...records.keys()];
  const depth = (name) => name.split("/").length;
  const [main, second] = names
    .filter((name) => /(^|\/)data\.pkl$/.test(name))
    .sort((a, b) => depth(a) - depth(b));
  if (!main) throw new Refusal(otherZip(names));
  if (second && depth(second) === depth(main))
    throw new Refusal("It holds several checkpoints. Zip each on its own.");
  await locate(file, [...records.values()]);
  // torch.serialization.set_crc32_options(False) leaves every checksum 0.
  if (records.get(main).crc === 0) for (const record of records.values()) record.crc = null;

  const prefix = main.slice(0, -"data.pkl".length);
  const met = { names: new Set() };
  async function load(part) {
    const cursor = new Cursor(await contentsOf(file, records.get(`${prefix}${part}.pkl`)));
    return unpickle(cursor, met, ([, type, key, device]) => {
      const block = records.get(`${prefix}${part}/${key}`);
      if (!block) throw new Damage("one of its storages is missing");
      return { block: Object.assign(block, { device }), type: storageType(dtypes, type), offset: 0 };
    });
  }
  const tensors = tensorsIn(await load("data"), recogniser(dtypes));
  const scripted = records.has(`${prefix}constants.pkl`);
  if (scripted) {
    // Tracing and freezing move weights here.
    const constants = tensorsIn(await load("constants"), recogniser(dtypes));
    tensors.push(...constants.map((tensor) => ({ ...tensor, name: `CONSTANTS.c${tensor.name}` })));
  }

  const isData = ({ name }) =>
    name.startsWith(prefix) && /^(data|constants)\/./.test(name.slice(prefix.length));
  const blocks = [...records.values()].filter(isData);
  const filled = blocks.filter((block) => block.bytes);
  const skippedData = filled.length > 0 && filled.every((block) => block.crc === 0);
  if (skippedData) for (const block of filled) block.crc = null;
  return {
    format: scripted ? "torchscript" : "zip",
    tensors,
    blocks,
    otherBlocks: [...records.values()].filter((record) => !isData(record)),
    met,
    skippedData,
    rearranged: !isLaidOutForTorch(names, prefix),
  };
}

// Five pickles, and then each storage as a count and its values. There are no checksums.
function readLegacy(file, { dtypes }) {
  return parseStart(file, (cursor) => {
    const [met, blocks] = [{ names: new Set() }, new Map()];
    function findStorage(description) {
      const [what, storageClass, key, device, count, part] = description;
      if (what === "module") return description[1]; // a class, saved with its source code
      const type = storageType(dtypes, storageClass);
      if (!blocks.has(key)) blocks.set(key, { bytes: count * type[1], crc: null, device });
      return { block: blocks.get(key), type, offset: part?.[1] ?? 0 };
    }
    const [_magic, _version, _system, tree, _keys] = range(5).map(() => unpickle(cursor, met, findStorage));
    if (cursor.at + total([...blocks.values()].map((block) => 8 + block.bytes)) > file.size) {
      throw new Damage("it is cut short");
    }
    return {
      format: "legacy",
      tensors: tensorsIn(tree, recogniser(dtypes)),
      blocks: [...blocks.values()],
      met,
    };
  });
}
