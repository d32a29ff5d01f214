// Two slices of one storage, and what each way of saving writes for them.

function render(root) {
  const SIZE = 16;
  const ends = range(SIZE + 1);
  const slices = [
    ["a", 2, 7],
    ["b", 5, 10],
  ].map(([name, from, to]) => ({
    name,
    start: slider(`${name}-start`, `${name} starts at`, ends, from),
    stop: slider(`${name}-stop`, `${name} stops before`, ends, to),
  }));
  const cellsOf = ({ start, stop }) => range(SIZE).filter((i) => start.read() <= i && i < stop.read());
  const cell = (number, kind) => element("span", { class: `stow-cell ${kind}` }, String(number));
  const strip = (cells) => element("div", { class: "stow-strip" }, ...cells);

  // These two strips stay in the page while the rest is redrawn, so that a drag can go on.
  const handles = slices.map((slice) => {
    const row = strip([]);
    row.classList.add("stow-drag");
    row.dataset.slice = slice.name;
    const under = ({ clientX }) => {
      const box = row.getBoundingClientRect();
      return Math.max(0, Math.min(SIZE - 1, Math.floor(((clientX - box.left) / box.width) * SIZE)));
    };
    let anchor = null;
    const drag = (event) => {
      if (anchor === null) return;
      slice.start.set(Math.min(anchor, under(event)));
      slice.stop.set(Math.max(anchor, under(event)) + 1);
      update();
    };
    row.onpointerdown = (event) => (
      row.setPointerCapture(event.pointerId),
      (anchor = under(event)),
      drag(event)
    );
    row.onpointermove = drag;
    row.onpointerup = row.onpointercancel = () => (anchor = null);
    const caption = element("code");
    root.append(element("p", {}, caption), row);
    return { row, caption };
  });
  root.prepend(element("p", {}, `x holds ${SIZE} values. Drag along a row to slice it, or use the sliders.`));

  function draw() {
    const [a, b] = slices.map(cellsOf);
    slices.forEach(({ name, start, stop }, i) => {
      handles[i].caption.textContent = `${name} = x[${start.read()}:${stop.read()}]`;
      handles[i].row.replaceChildren(
        ...range(SIZE).map((n) => cell(n, [a, b][i].includes(n) ? "stow-used" : "")),
      );
    });
    const either = range(SIZE).filter((n) => a.includes(n) || b.includes(n));
    const overlap = either.length < a.length + b.length;
    const ways = [
      ["torch", "torch.save", [range(SIZE)], "keeps the sharing"],
      ["clone", "clone, then torch.save", [a, b], "loses the sharing"],
      ["stow", "stow.save", overlap ? [either] : [a, b], "keeps the sharing"],
    ];
    return ways.flatMap(([name, label, storages, sharing]) => {
      const count = total(storages.map((storage) => storage.length));
      const hidden = storages.flat().filter((n) => !either.includes(n)).length;
      const remarks = [hidden && `${hidden} in neither slice`, overlap && sharing].filter(Boolean);
      return [
        element(
          "p",
          {},
          element("code", {}, label),
          " writes ",
          result(name, count),
          " values",
          ...remarks.map((text) => `; ${text}`),
        ),
        ...storages
          .filter((storage) => storage.length)
          .map((storage) =>
            strip(storage.map((n) => cell(n, either.includes(n) ? "stow-used" : "stow-waste"))),
          ),
      ];
    });
  }
  const update = follow(
    root,
    slices.flatMap(({ start, stop }) => [start, stop]),
    draw,
  );
}
