// Eight codes laid end to end across bytes, as in torchstow/quant/packing.py.

function render(root) {
  const width = slider("bits", "bits a code", [1, 2, 3, 4, 5, 6, 7, 8], 3);
  const chosen = slider("code", "point at code", range(8), 2);
  const update = follow(root, [width, chosen], () => {
    const [bits, at] = [width.read(), chosen.read()];
    const codes = range(8).map((j) => (37 * j + 91 + (j >> 1)) % 2 ** bits); // any values would do
    // Bit n of the string is bit n % bits of code n / bits, and lies in byte n / 8.
    const owner = (n) => Math.floor(n / bits);
    const bit = (n) => (codes[owner(n)] >> (n % bits)) & 1;
    const kind = (j) => `stow-cell ${j === at ? "stow-used" : j % 2 ? "stow-other" : ""}`;
    const row = (label, cells, after = "") =>
      element(
        "div",
        { class: "stow-bits" },
        element("span", {}, label),
        ...cells,
        element("span", {}, after),
      );
    const bytes = range(bits).map((byte) => {
      const places = range(8).map((i) => 8 * byte + 7 - i); // the highest bit is written first
      const value = total(places.map((n) => bit(n) << (n % 8)));
      const cells = places.map((n) =>
        element("span", { class: kind(owner(n)), "data-code": owner(n) }, String(bit(n))),
      );
      return row(`byte ${byte}`, cells, result(`byte${byte}`, value));
    });
    const [first, last] = [at * bits, (at + 1) * bits - 1].map((n) => Math.floor(n / 8));
    const where =
      first === last
        ? `lies in byte ${first}`
        : `begins at the left end of byte ${first}, and goes on at the right end of byte ${last}`;
    return [
      row(
        "codes",
        codes.map((code, j) =>
          element(
            "span",
            { class: kind(j), "data-code": j, "data-name": `code${j}`, "data-value": code },
            String(code),
          ),
        ),
      ),
      element(
        "p",
        {},
        `Eight codes take ${bits} byte${bits > 1 ? "s" : ""}. Code ${at} is ${codes[at]}, or `,
        element("code", {}, codes[at].toString(2).padStart(bits, "0")),
        ` in binary. It ${where}.`,
      ),
      ...bytes,
    ];
  });
  root.addEventListener("pointerover", ({ target }) => {
    const code = Number(target.dataset?.code ?? chosen.read());
    if (code !== chosen.read()) (chosen.set(code), update());
  });
}
