// What every control uses. Each control's file defines render(root, data), and is joined to this one.

// Build an element. Children that are strings become text nodes, so nothing is ever read as HTML.
function element(tag, attributes = {}, ...children) {
  const drawn = ["svg", "line", "circle", "rect", "text"].includes(tag);
  const node = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const range = (count) => Array.from({ length: count }, (_, i) => i);
const total = (numbers) => numbers.reduce((sum, number) => sum + number, 0);
const grouped = (number) => number.toLocaleString("en-US");

function human(bytes) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  let power = 0;
  for (; bytes >= 999.5 && power < units.length - 1; power++) bytes /= 1000;
  return `${bytes.toFixed(power && bytes < 99.95 ? 1 : 0)} ${units[power]}`;
}

// A slider over a list of choices. `read()` gives the chosen one.
function slider(name, label, choices, start, show = String) {
  const input = element("input", { type: "range", name, min: 0, max: choices.length - 1 });
  const shown = element("span", { class: "stow-shown", "aria-hidden": "true" });
  const read = () => choices[input.value];
  const refresh = () => input.setAttribute("aria-valuetext", (shown.textContent = show(read())));
  const set = (choice) => ((input.value = choices.indexOf(choice)), refresh());
  input.addEventListener("input", refresh);
  set(start);
  return { node: element("label", {}, element("span", {}, label), input, shown), read, set };
}

// A menu of {label: value}.
function menu(name, label, options) {
  const select = element("select", { name }, ...Object.keys(options).map((text) => element("option", {}, text)));
  return { node: element("label", {}, element("span", {}, label), select), read: () => options[select.value] };
}

function checkbox(name, label) {
  const input = element("input", { type: "checkbox", name });
  return { node: element("label", {}, element("span", {}, label), input), read: () => input.checked };
}

// A number that the control worked out. The exact value is kept beside its text, where tests read it.
const result = (name, value, text = grouped(value)) => element("b", { "data-name": name, "data-value": value }, text);

// Lay out the inputs, and show what draw() returns whenever one changes. A failure shows in its place.
function follow(root, inputs, draw) {
  const view = element("div", { "aria-live": "polite" });
  const update = () => {
    try {
      view.replaceChildren(...draw());
    } catch (error) {
      view.replaceChildren(element("p", { class: "stow-error" }, `This could not be worked out: ${error.message}`));
    }
  };
  const form = element("div", { class: "stow-inputs" }, ...inputs.map((input) => input.node));
  // JupyterLab would take the arrow keys for itself.
  for (const field of form.querySelectorAll("input, select")) field.dataset.lmSuppressShortcuts = "true";
  form.addEventListener("input", update);
  root.append(form, view);
  update();
  return update;
}
