// The zip container: where each record lies.

async function zipDirectory(file) {
  const tailSize = Math.min(file.size, 66000); // the end record, and the longest comment that can follow it
  const tail = await bytesOf(file, file.size - tailSize, tailSize);
  const end = tail.findLastIndex((_, at) => little(tail, at, 4) === 0x06054b50);
  if (end < 0 || end + 22 > tailSize)
    throw new Damage("it is cut short, before the zip directory that should end it");
  if (little(tail, end - 20, 4) !== 0x07064b50)
    return bytesOf(file, little(tail, end + 16, 4), little(tail, end + 12, 4));
  const zip64 = await bytesOf(file, little(tail, end - 12, 8), 56);
  return bytesOf(file, little(zip64, 48, 8), little(zip64, 40, 8));
}

// Every record by name, as a block. Its `start` is not known until it is located.
async function zipRecords(file) {
  const directory = await zipDirectory(file);
  const records = new Map();
  for (let at = 0; at < directory.length;) {
    const field = (offset, size) => little(directory, at + offset, size);
    if (field(0, 4) !== 0x02014b50) throw new Damage("its zip directory is malformed");
    const nameEnd = 46 + field(28, 2);
    const extraEnd = nameEnd + field(30, 2);
    const name = Cursor.decoder.decode(directory.subarray(at + 46, at + nameEnd));
    const [encrypted, method] = [field(8, 2) & 1, field(10, 2)];
    if (encrypted || ![0, 8].includes(method)) {
      throw new Refusal(
        "It is encrypted, or compressed in a rare way. Unzip it, and zip it again with deflate or none.",
      );
    }
    // A field that overflowed 32 bits is repeated, in this order, in the extra block that has the tag 1.
    let wide = nameEnd;
    while (wide < extraEnd && field(wide, 2) !== 1) wide += 4 + field(wide + 2, 2);
    const widened = [4, 12, 20].map((offset) => field(wide + offset, 8));
    const [bytes, stored, header] = [24, 20, 42].map((offset) =>
      field(offset, 4) === 0xffffffff ? widened.shift() : field(offset, 4),
    );
    records.set(name, { name, bytes, header, crc: field(16, 4), deflated: method ? stored : undefined });
    at += extraEnd + field(32, 2);
  }
  return records;
}

// Find where each record's data starts. Only the small header in front of it says.
async function locate(file, records) {
  const AT_ONCE = 256;
  async function locateOne(record) {
    const header = await bytesOf(file, record.header, 30);
    if (little(header, 0, 4) !== 0x04034b50)
      throw new Damage(`its record ${record.name} is not where the zip directory says`);
    record.start = record.header + 30 + little(header, 26, 2) + little(header, 28, 2);
  }
  for (let i = 0; i < records.length; i += AT_ONCE)
    await Promise.all(records.slice(i, i + AT_ONCE).map(locateOne));
}

async function contentsOf(file, record) {
  if (record.bytes > MOST_HEADER)
    throw new Refusal(`Its pickle is over 100 MB, too large for this page. ${USE_LIBRARY}`);
  const bytes = new Uint8Array(record.bytes);
  let at = 0;
  for await (const piece of piecesOf(file, record)) {
    bytes.set(piece, at);
    at += piece.length;
  }
  if (record.crc !== null && crc32(bytes) !== record.crc) throw new Damage("its pickle fails its checksum");
  return bytes;
}
