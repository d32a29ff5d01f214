// The language model's control. Nothing of the model is fetched until the reader asks for it.

// Each file of the model is a script that hands its contents to the element that loaded it. Unlike fetch,
// that also works in a site that is opened from the disk.
function download(url) {
  return new Promise((resolve, reject) => {
    const script = Object.assign(element("script", { src: url }), { deliver: resolve, onerror: reject });
    script.onload = () => reject(new Error("It is not a file of the model.")); // too late if it has delivered
    document.head.append(script);
  });
}

// A worker that holds the model. `progress` is called as each part of the weights arrives.
async function startWorker({ folder, parts, partBytes, bytes: size }, progress) {
  const url = (name) => `${document.documentElement.dataset.content_root}${folder}/${name}.js`;
  const bytes = new Uint8Array(size);
  async function fetchPart(part) {
    const text = atob(await download(url(`weights-${part}`)));
    for (let i = 0; i < text.length; i++) bytes[part * partBytes + i] = text.charCodeAt(i);
    progress();
  }
  const [{ program, ...model }] = await Promise.all([download(url("model")), ...range(parts).map(fetchPart)]);
  const worker = new Worker(URL.createObjectURL(new Blob([program], { type: "text/javascript" })));
  worker.postMessage({ ...model, bytes }, [bytes.buffer]);
  return worker;
}

const percent = (share) => `${(100 * share).toFixed(share < 0.0995 ? 1 : 0)}%`;
const oneLine = (text) => inert(text.replaceAll("\n", "↵"), 2000);

function nextTokenTable(next, label) {
  const longest = Math.max(...next.flatMap((row) => [row.float, row.quantized]));
  function share(row, side, kind) {
    const bar = element(
      "div",
      { class: "stow-bar" },
      element("span", { class: kind, style: `width:${(100 * row[side]) / longest}%` }),
    );
    return element("td", {}, result(`${side} ${row.token}`, row[side], percent(row[side])), bar);
  }
  const rows = next.map((row) =>
    element(
      "tr",
      {},
      element("td", {}, element("code", {}, oneLine(row.text).replaceAll(" ", "␣"))),
      share(row, "float", "stow-used"),
      share(row, "quantized", "stow-waste"),
    ),
  );
  const headings = ["next token", "float16", label].map((text) => element("th", {}, text));
  return element(
    "table",
    { class: "stow-tokens" },
    element("thead", {}, element("tr", {}, ...headings)),
    element("tbody", {}, ...rows),
  );
}

function draw(answer) {
  const label = `${answer.bits} bits${answer.rotate ? ", rotated" : ""}`;
  function side(name, title, kind) {
    const { tokens, bytes, same, own } = answer[name];
    const prompt = element(
      "i",
      { "data-name": "prompt", "data-value": answer.prompt },
      oneLine(answer.promptText),
    );
    return element(
      "div",
      {},
      element("p", {}, `${title}: a file of `, result(`${name} bytes`, bytes, human(bytes))),
      element(
        "p",
        { class: "stow-written", "data-name": `${name} tokens`, "data-value": tokens },
        prompt,
        oneLine(same),
        element("span", { class: kind }, oneLine(own)),
      ),
    );
  }
  return [
    element(
      "div",
      { class: "stow-pair" },
      side("float", "float16", "stow-used"),
      side("quantized", label, "stow-waste"),
    ),
    answer.skipped
      ? note(`The model here reads only the last ${answer.prompt.length} tokens of a prompt.`)
      : "",
    element(
      "p",
      {},
      "KL divergence from float16: ",
      result("divergence", answer.divergence, answer.divergence.toPrecision(2)),
    ),
    nextTokenTable(answer.next, label),
  ];
}

// Ask the worker one question at a time. Of the changes that come meanwhile, only the last is asked.
function converse(root, worker) {
  const prompt = textField("prompt", "prompt", "Scientists have found that", { maxlength: 500 });
  const bits = slider("bits", "bits a weight", [8, 7, 6, 5, 4, 3, 2], 4);
  const rotate = checkbox("rotate", "rotation");
  const everything = checkbox("everything", "embedding and head too");
  const view = element("div", { "aria-live": "polite" }, note("Starting…"));
  let outdated = false;

  function ask() {
    outdated = view.ariaBusy === "true";
    if (outdated) return;
    view.ariaBusy = "true";
    worker.postMessage({
      prompt: prompt.read(),
      bits: bits.read(),
      rotate: rotate.read(),
      everything: everything.read(),
    });
  }
  worker.onmessage = ({ data: answer }) => {
    view.replaceChildren(...draw(answer));
    view.ariaBusy = "false";
    if (outdated) ask();
  };
  worker.onerror = (error) => {
    view.replaceChildren(
      warning(
        `The model stopped: ${error.message} It needs about 200 MB of memory. Reload the page to try again.`,
      ),
    );
    view.ariaBusy = "false";
  };
  root.replaceChildren(form([prompt, bits, rotate, everything], ask), view);
  bits.node.querySelector("input").focus({ preventScroll: true }); // the button that had the focus is gone
  ask();
}

function render(root, files) {
  const status = element("div", { "aria-live": "polite" });
  const load = button(`Load the model (${human(files.bytes)})`, async () => {
    const bar = element("progress", { max: files.parts, value: 0, "aria-label": "Downloaded" });
    load.disabled = true;
    status.replaceChildren(element("p", {}, "Downloading ", bar));
    try {
      converse(root, await startWorker(files, () => bar.value++));
    } catch {
      status.replaceChildren(
        warning("The model could not be downloaded. Check your connection, and try again."),
      );
      load.disabled = false;
    }
  });
  root.append(load, status);
}
