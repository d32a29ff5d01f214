// One number in each floating-point format: its bits, and whether it rounds, overflows or vanishes.

// Most formats keep their highest exponent for infinity and NaN. E4M3 keeps just one pattern, for NaN.
const FORMATS = {
  float32: { exponentBits: 8, fractionBits: 23, infinite: true },
  bfloat16: { exponentBits: 8, fractionBits: 7, infinite: true },
  float16: { exponentBits: 5, fractionBits: 10, infinite: true },
  float8_e5m2: { exponentBits: 5, fractionBits: 2, infinite: true },
  float8_e4m3fn: { exponentBits: 4, fractionBits: 3, infinite: false },
};

const EXAMPLES = {
  "a weight": "0.1",
  "a weight after one small step": "1.001",
  "a token's position": "257",
  "a large activation": "70000",
  "a small gradient": "1e-6",
  "Adam's epsilon": "1e-8",
  "an attention mask": "-1e9",
  "your own": "",
};

const biasOf = ({ exponentBits }) => 2 ** (exponentBits - 1) - 1;

// A pattern is a format's bits without the sign, read as a whole number. Larger patterns are larger values.
function largestPattern({ exponentBits, fractionBits, infinite }) {
  return infinite ? (2 ** exponentBits - 1) * 2 ** fractionBits - 1 : 2 ** (exponentBits + fractionBits) - 2;
}

function valueOf(pattern, format) {
  const steps = 2 ** format.fractionBits;
  const [exponent, fraction] = [Math.floor(pattern / steps), (pattern % steps) / steps];
  // The exponent 0 is for the subnormal numbers, which have no 1 in front of their fraction.
  return (exponent ? 1 + fraction : fraction) * 2 ** (Math.max(exponent, 1) - biasOf(format));
}

// The pattern nearest to a size, as if the exponent had no upper end. Halves go to the even one.
function nearestPattern(size, format) {
  let exponent = 1;
  while (exponent < 2 ** format.exponentBits && 2 ** (exponent + 1 - biasOf(format)) <= size) exponent++;
  const steps = 2 ** format.fractionBits;
  return (
    (exponent - 1) * steps + roundBetween((size / 2 ** (exponent - biasOf(format))) * steps, 0, 2 * steps)
  );
}

// What a float32 becomes, as {pattern, size, fate}. `saturates` is whether torch clamps to E4M3's largest value.
function cast(size, format, saturates) {
  const [pattern, largest] = [nearestPattern(size, format), largestPattern(format)];
  if (pattern <= largest) return { pattern, size: valueOf(pattern, format) };
  if (format.infinite) return { pattern: largest + 1, size: Infinity, overflows: "to infinity" };
  if (saturates)
    return {
      pattern: largest,
      size: valueOf(largest, format),
      overflows: "and torch gives its largest value",
    };
  return { pattern: largest + 1, size: NaN, overflows: "to NaN, as it has no infinity" };
}

function shortly(number, digits = 3) {
  const rounded = Number(number.toPrecision(digits));
  return rounded && (Math.abs(rounded) < 1e-4 || Math.abs(rounded) >= 1e7)
    ? rounded.toExponential()
    : String(rounded);
}

function fateOf(wanted, { pattern, size, overflows }, format) {
  if (size === wanted) return "Exact.";
  if (overflows) return `Overflows, ${overflows}.`;
  if (size === 0) return "Vanishes: it becomes zero.";
  const subnormal =
    pattern < 2 ** format.fractionBits ? " It is subnormal: so small that it has lost some of its bits." : "";
  return `Rounds, by ${shortly((100 * Math.abs(size - wanted)) / wanted, 2)}%.${subnormal}`;
}

function formatRow(name, format, number, saturates) {
  const { exponentBits, fractionBits } = format;
  const negative = number < 0 || Object.is(number, -0);
  const stored = cast(Math.abs(single(number)), format, saturates);
  const value = negative ? -stored.size : stored.size;
  const bits = Number(negative) + stored.pattern.toString(2).padStart(exponentBits + fractionBits, "0");
  const kindOf = (i) => (i === 0 ? "stow-other" : i <= exponentBits ? "stow-waste" : "stow-used");
  const cells = [...bits].map((bit, i) => element("span", { class: `stow-cell ${kindOf(i)}` }, bit));
  const label = `Sign ${bits[0]}, exponent ${bits.slice(1, 1 + exponentBits)}, fraction ${bits.slice(1 + exponentBits)}`;
  const fate = fateOf(Math.abs(number), stored, format);
  const limits = [1, largestPattern(format)].map((pattern) =>
    shortly(valueOf(pattern, format), format.exponentBits < 8 && pattern > 1 ? 5 : 2),
  );
  return [
    element(
      "p",
      {},
      element("code", {}, name),
      " holds ",
      result(name, value, shortly(value, 9)),
      ". ",
      element("span", { "data-name": `${name} fate`, "data-value": fate.split(/\W/)[0] }, fate),
    ),
    element(
      "div",
      {
        class: "stow-float",
        role: "img",
        "aria-label": label,
        "data-name": `${name} bits`,
        "data-value": bits,
      },
      ...cells,
    ),
    note(
      `${exponentBits} bits of exponent and ${fractionBits} of fraction reach from ${limits[0]} to ${limits[1]}.`,
    ),
  ];
}

function parseNumber(text) {
  const plain = text
    .normalize("NFKC")
    .trim()
    .replaceAll("−", "-")
    .replace(/(?<=\d)_(?=\d)/g, "");
  if (/^[-+]?inf(inity)?$/i.test(plain)) return plain.startsWith("-") ? -Infinity : Infinity;
  if (/^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i.test(plain)) return Number(plain);
  throw new Refusal("Type a number as you would in Python, with a point and no commas: 0.1, 70000 or 1e-8.");
}

function render(root, { saturates }) {
  const example = menu("example", "example", EXAMPLES);
  const typed = textField("number", "number", example.read(), { maxlength: 40 });
  typed.node.classList.remove("stow-wide");
  example.node.addEventListener("input", () => example.read() && typed.set(example.read()));
  typed.node.addEventListener("input", () => example.set(""));
  follow(root, [example, typed], () => {
    const number = parseNumber(typed.read());
    const key = (kind, text) => element("span", { class: `stow-key ${kind}` }, text);
    return [
      note(
        "The bits are the ",
        key("stow-other", "sign"),
        ", the ",
        key("stow-waste", "exponent"),
        ", which sets the range, and the ",
        key("stow-used", "fraction"),
        ", which sets the precision.",
      ),
      ...Object.entries(FORMATS).flatMap(([name, format]) => formatRow(name, format, number, saturates)),
    ];
  });
}
