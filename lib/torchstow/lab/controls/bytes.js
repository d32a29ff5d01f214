// Reading parts of a file that may be far larger than memory, and checking them against their checksums.

const MOST_HEADER = 100e6;
const USE_LIBRARY = "Use torchstow inspect.";

class Damage extends Refusal {
  constructor(why) {
    super(`The file is damaged: ${why}. Download or copy it again.`);
  }
}

// More bytes were wanted than there are.
class CutShort extends Damage {
  constructor() {
    super("it is cut short");
  }
}

async function bytesOf(file, start, count) {
  if (!(start >= 0 && start + count <= file.size)) throw new CutShort();
  if (count > MOST_HEADER)
    throw new Refusal(`Its header is over 100 MB, too large for this page. ${USE_LIBRARY}`);
  return new Uint8Array(await file.slice(start, start + count).arrayBuffer());
}

// The little-endian number of `size` bytes at `at`.
function little(bytes, at, size) {
  let number = 0;
  for (let i = at + size - 1; i >= at; i--) number = 256 * number + bytes[i];
  return number;
}

// Takes values from the front of some bytes, one after another.
class Cursor {
  static decoder = new TextDecoder();
  at = 0;

  constructor(bytes) {
    this.bytes = bytes;
  }

  // Gives the place of what it skipped.
  skip(count) {
    if (!(count >= 0 && this.at + count <= this.bytes.length)) throw new CutShort();
    this.at += count;
    return this.at - count;
  }

  number(size) {
    return little(this.bytes, this.skip(size), size);
  }

  raw(count) {
    return this.bytes.subarray(this.skip(count), this.at);
  }

  text(count) {
    return Cursor.decoder.decode(this.raw(count));
  }
}

// For a header that doesn't say where it ends: read ever more of the file, until `parse` has enough.
async function parseStart(file, parse) {
  for (let count = 2 ** 18; ; count *= 4) {
    const cursor = new Cursor(await bytesOf(file, 0, Math.min(count, file.size)));
    try {
      return parse(cursor);
    } catch (error) {
      if (!(error instanceof CutShort) || count >= file.size) throw error;
    }
  }
}

// Entry 256 * k + n is the CRC-32 of the byte n with k zero bytes after it. So eight bytes take one step.
const CRC_TABLE = Int32Array.from(range(8 * 256), (entry) => {
  let crc = entry % 256;
  for (let bit = 0; bit < 8 + 8 * Math.floor(entry / 256); bit++)
    crc = crc & 1 ? 0xedb88320 ^ (crc >>> 1) : crc >>> 1;
  return crc;
});

// The CRC-32 of `bytes`, after earlier bytes whose CRC-32 was `before`.
function crc32(bytes, before = 0) {
  const [table, view] = [CRC_TABLE, new DataView(bytes.buffer, bytes.byteOffset, bytes.length)];
  let crc = ~before;
  let at = 0;
  for (const last = bytes.length - 8; at <= last; at += 8) {
    const low = crc ^ view.getInt32(at, true);
    const high = view.getInt32(at + 4, true);
    // prettier-ignore
    crc = table[7 * 256 + (low & 255)] ^ table[6 * 256 + ((low >>> 8) & 255)]
        ^ table[5 * 256 + ((low >>> 16) & 255)] ^ table[4 * 256 + (low >>> 24)]
        ^ table[3 * 256 + (high & 255)] ^ table[2 * 256 + ((high >>> 8) & 255)]
        ^ table[256 + ((high >>> 16) & 255)] ^ table[high >>> 24];
  }
  for (; at < bytes.length; at++) crc = table[(crc ^ bytes[at]) & 255] ^ (crc >>> 8);
  return ~crc >>> 0;
}

// A block is a stretch of the file: {start, bytes, crc}. Its `crc` is null if the file has none for it, and
// if it is compressed, `deflated` is its size in the file. This yields its bytes, a few megabytes at a time.
async function* piecesOf(file, block) {
  const PIECE = 2 ** 22;
  if (block.deflated === undefined) {
    const read = (at) => bytesOf(file, block.start + at, Math.min(PIECE, block.bytes - at));
    // The browser reads the next piece while this one is used.
    let next;
    for (let at = 0; at < block.bytes; at += PIECE) {
      const piece = await (next ?? read(at));
      if (at + PIECE < block.bytes) next = read(at + PIECE);
      yield piece;
    }
    return;
  }
  const stored = file.slice(block.start, block.start + block.deflated);
  const reader = stored.stream().pipeThrough(new DecompressionStream("deflate-raw")).getReader();
  const malformed = (error) =>
    Promise.reject(error instanceof TypeError ? new Damage("its compressed data is malformed") : error);
  for (let left = block.bytes; left > 0;) {
    const { value, done } = await reader.read().catch(malformed);
    if (done || value.length > left)
      throw new Damage("a compressed record is not of the size that it states");
    left -= value.length;
    yield value;
  }
}

// The blocks that fail their checksum. `progress` is told the size of each piece; `signal` can abort.
async function damagedBlocks(file, blocks, progress, signal) {
  const damaged = [];
  for (const block of blocks) {
    let crc = 0;
    for await (const piece of piecesOf(file, block)) {
      signal.throwIfAborted();
      crc = crc32(piece, crc);
      progress(piece.length);
    }
    if (crc !== block.crc) damaged.push(block);
  }
  return damaged;
}
