// What every control uses. Each control's file defines render(root, data), and is joined to this one.

// Build an element. Children that are strings become text nodes, so nothing is ever read as HTML.
function element(tag, attributes = {}, ...children) {
  const drawn = ["svg", "line", "circle", "rect", "text"].includes(tag);
  const node = drawn
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const range = (count) => Array.from({ length: count }, (_, i) => i);
const total = (numbers) => numbers.reduce((sum, number) => sum + number, 0);
const product = (numbers) => numbers.reduce((result, number) => result * number, 1);
const grouped = (number) => number.toLocaleString("en-US");

function human(bytes) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  let power = 0;
  for (; bytes >= 999.5 && power < units.length - 1; power++) bytes /= 1000;
  return `${bytes.toFixed(power && bytes < 99.95 ? 1 : 0)} ${units[power]}`;
}

// Text from outside, with control characters spelled out, and those that change the direction of text.
function inert(text, most = 300) {
  return String(text)
    .slice(0, most)
    .replace(/\p{C}/gu, (character) => `\\u{${character.codePointAt(0).toString(16)}}`);
}

const note = (...text) => element("p", { class: "stow-note" }, ...text);
const warning = (...text) => element("p", { class: "stow-error" }, ...text);

// A number that the control worked out. The exact value is kept beside its text, where tests read it.
const result = (name, value, text = grouped(value)) =>
  element("b", { "data-name": name, "data-value": value }, text);

function button(label, onclick) {
  return Object.assign(element("button", { type: "button" }, label), { onclick });
}

// Inputs. Each is {node, read}, where `read()` gives its value.

const labelled = (label, ...fields) => element("label", {}, element("span", {}, label), ...fields);

// A slider over a list of choices.
function slider(name, label, choices, start, show = String) {
  const input = element("input", { type: "range", name, min: 0, max: choices.length - 1 });
  const shown = element("span", { class: "stow-shown", "aria-hidden": "true" });
  const read = () => choices[input.value];
  function refresh() {
    shown.textContent = show(read());
    input.setAttribute("aria-valuetext", shown.textContent);
  }
  function set(choice) {
    input.value = choices.indexOf(choice);
    refresh();
  }
  input.addEventListener("input", refresh);
  set(start);
  return { node: labelled(label, input, shown), read, set };
}

// A menu of {label: value}.
function menu(name, label, options) {
  const select = element(
    "select",
    { name },
    ...Object.keys(options).map((text) => element("option", {}, text)),
  );
  const set = (value) => (select.value = Object.keys(options).find((text) => options[text] === value));
  return { node: labelled(label, select), read: () => options[select.value], set };
}

function checkbox(name, label) {
  const input = element("input", { type: "checkbox", name });
  return { node: labelled(label, input), read: () => input.checked };
}

// A line of text, or with `rows` a box.
function textField(name, label, start, attributes = {}) {
  const input = element(attributes.rows ? "textarea" : "input", {
    name,
    spellcheck: "false",
    autocapitalize: "off",
    ...attributes,
  });
  const node = labelled(label, input);
  node.classList.add("stow-wide");
  input.value = start;
  return { node, read: () => input.value, set: (text) => (input.value = text) };
}

// Lay out the inputs, and call `update` whenever one changes.
function form(inputs, update) {
  const node = element("div", { class: "stow-inputs" }, ...inputs.map((input) => input.node));
  // JupyterLab would take the arrow keys for itself.
  for (const field of node.querySelectorAll("input, select, textarea"))
    field.dataset.lmSuppressShortcuts = "true";
  node.addEventListener("input", update);
  return node;
}

// An error whose message is written for the reader.
class Refusal extends Error {}

// Lay out the inputs, and show what draw() returns whenever one changes. A failure shows in its place.
function follow(root, inputs, draw) {
  const view = element("div", { "aria-live": "polite" });
  function update() {
    try {
      view.replaceChildren(...draw());
    } catch (error) {
      view.replaceChildren(
        warning(error instanceof Refusal ? error.message : `This could not be worked out: ${error.message}`),
      );
    }
  }
  root.append(form(inputs, update), view);
  update();
  return update;
}
