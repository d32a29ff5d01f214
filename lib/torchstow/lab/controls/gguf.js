// GGUF, the format of llama.cpp: a header of settings and of tensors' places, and then their bytes.

const GGUF_STRING = 8;
const GGUF_ARRAY = 9;
// The bytes of each other type of setting, by its number.
const GGUF_SIZES = { 0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8 };

// The value of a setting. Only strings and unsigned numbers are used, so lists are skipped.
function ggufSetting(cursor, type) {
  if (type === GGUF_STRING) return cursor.text(cursor.number(8));
  if (type in GGUF_SIZES) return cursor.number(GGUF_SIZES[type]);
  if (type !== GGUF_ARRAY) throw new Damage("one of its settings is of no known type");
  const [itemType, count] = [cursor.number(4), cursor.number(8)];
  if (itemType in GGUF_SIZES) cursor.skip(count * GGUF_SIZES[itemType]);
  else for (let i = 0; i < count; i++) ggufSetting(cursor, itemType);
  return null;
}

// `types` gives, for each type of tensor, its name, and how many values a block of how many bytes holds.
function ggufTensor(cursor, types) {
  const name = cursor.text(cursor.number(8));
  const dimensions = cursor.number(4);
  if (dimensions > 8) throw new Damage(`${name} has ${dimensions} dimensions`);
  const shape = range(dimensions)
    .map(() => cursor.number(8))
    .reverse(); // the file lists the columns first
  const [type, offset] = [cursor.number(4), cursor.number(8)];
  if (!(type in types)) throw new Refusal(`${name} is of type ${type}, which is newer than this page.`);
  const [dtype, values, bytes] = types[type];
  const block = { offset, bytes: (product(shape) / values) * bytes, crc: null };
  const kind = values > 1 ? `${+((8 * bytes) / values).toFixed(2)} bits a weight` : undefined;
  return { name, dtype, shape, kind, views: [new View(block, ["uint8", 1], [block.bytes])] };
}

function readGguf(file, { ggufTypes }) {
  return parseStart(file, (cursor) => {
    const [_magic, version] = [cursor.skip(4), cursor.number(4)];
    if (version !== 2 && version !== 3)
      throw new Refusal("It is big-endian GGUF, or of a version that this page doesn't read.");
    const [tensorCount, settingCount] = [cursor.number(8), cursor.number(8)];
    if (tensorCount + settingCount > MOST_NODES) throw new Damage("its header lists millions of entries");
    const settings = new Map();
    for (let i = 0; i < settingCount; i++)
      settings.set(cursor.text(cursor.number(8)), ggufSetting(cursor, cursor.number(4)));
    const tensors = range(tensorCount).map(() => ggufTensor(cursor, ggufTypes));
    const blocks = tensors.map((tensor) => tensor.views[0].block);
    const alignment = settings.get("general.alignment") || 32;
    const start = Math.ceil(cursor.at / alignment) * alignment;
    if (blocks.some((block) => start + block.offset + block.bytes > file.size))
      throw new Damage("it is cut short");
    return { format: "gguf", tensors, blocks, architecture: settings.get("general.architecture") };
  });
}
