// Byte-level byte-pair encoding, as in GPT-2: text to token numbers, and back.

// Tokens never reach across these pieces: a word with the space before it, a number, or a run of other signs.
const PIECES =
  /'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\p{White_Space}\p{L}\p{N}]+|\p{White_Space}+(?!\P{White_Space})|\p{White_Space}+/gu;

class Tokenizer {
  // `byteTokens` has each byte's token. `merges` has [left, right, merged] tokens, in the order that they apply.
  constructor({ byteTokens, merges }) {
    this.byteTokens = byteTokens;
    this.merges = new Map(
      merges.map(([left, right, merged], rank) => [`${left} ${right}`, { merged, rank }]),
    );
    this.bytes = []; // of each token
    byteTokens.forEach((token, byte) => token !== null && (this.bytes[token] = [byte]));
    for (const [left, right, merged] of merges)
      this.bytes[merged] = [...this.bytes[left], ...this.bytes[right]];
  }

  encode(text) {
    const pieces = text.normalize("NFC").match(PIECES) ?? [];
    return pieces.flatMap((piece) =>
      this.merged(Array.from(new TextEncoder().encode(piece), (byte) => this.byteTokens[byte])),
    );
  }

  merged(tokens) {
    for (;;) {
      let first; // of the merges that could apply
      for (let at = 0; at + 1 < tokens.length; at++) {
        const merge = this.merges.get(`${tokens[at]} ${tokens[at + 1]}`);
        if (merge && (!first || merge.rank < first.rank)) first = { ...merge, at };
      }
      if (!first) return tokens;
      tokens.splice(first.at, 2, first.merged);
    }
  }

  decode(tokens) {
    const mark = [...new TextEncoder().encode("[end]")]; // for the special tokens, which have no bytes
    return new TextDecoder().decode(Uint8Array.from(tokens.flatMap((token) => this.bytes[token] ?? mark)));
  }
}
