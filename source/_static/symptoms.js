// Find the entry of the troubleshooting page, among SYMPTOMS, for a pasted error or a few typed words.
(() => {
  /** A traceback quotes source code, which holds other errors' messages. Python indents it; Jupyter numbers it. */
  function withoutSource(paste) {
    const plain = paste.replace(/\x1b\[[\d;]*m/g, "").replace(/\r\n?/g, "\n");
    const calledLoad = /torch[./\\](load|serialization)/.test(plain) ? "torch.load " : "";
    const lines = plain.replace(/^ {1,2}File ".*\n( {3,}.*\n)*/gm, "").split("\n");
    const inJupyter = /^-+> *\d+ /m.test(plain);
    return calledLoad + lines.filter((line) => !(inJupyter && /^(-+>| ) *\d+( |$)/.test(line))).join(" ");
  }

  /** Case, spacing and the style of quotes change on the way through chats and terminals. */
  const normal = (text) => text.toLowerCase().replace(/[‘’“”"`]/g, "'").replace(/\s+/g, " ").trim();

  /** Whether the message's parts are in the text, in order. A number must be whole: 31 is not 310. */
  function quotes(text, message) {
    let from = 0;
    return message.split(/ ?\.\.\. ?/).map(normal).every((part) => {
      const at = text.indexOf(part, from);
      from = at + part.length;
      return at >= 0 && !/^\d\d/.test(text.slice(from - 1, from + 1));
    });
  }

  const words = (text) => text.toLowerCase().match(/[a-z_]{2,}/g) ?? [];
  const pairs = (text) => words(text).map((word, i, all) => `${all[i - 1]} ${word}`).slice(1);
  const COMMON = new Set(["the", "is", "are", "after", "than", "far", "my", "model"]);
  const SAME = new Map([["huge", "large"], ["big", "large"], ["spike", "jump"], ["spikes", "jump"]]);
  const stems = (text) => words(text).filter((word) => !COMMON.has(word))
    .map((word) => (SAME.get(word) ?? word).slice(0, 4));

  /** How much of a short, typed query is in an entry: a piece of a message, or the reader's own words. */
  function resemblance({ title, messages }, query) {
    if (!messages.length) {
      const typed = new Set(stems(query));
      return stems(title).filter((stem) => typed.has(stem)).length >= 2 && typed.size < 10 ? 0.7 : 0;
    }
    const typed = pairs(query);
    const known = new Set(messages.flatMap(pairs));
    const shared = typed.filter((pair) => known.has(pair)).length;
    if (/Error:/.test(query)) return Number(shared > 0 && shared === typed.length); // half a match is another error
    const ownName = shared >= 2 ? 2 : 0; // such as a layer's, which no message has
    return shared / Math.max(1, shared, typed.length - ownName);
  }

  function matches(query) {
    const text = normal(withoutSource(query));
    // The page goes from the particular to the general, and a later entry's fix could do harm here.
    const exact = SYMPTOMS.find(({ messages }) => messages.some((message) => quotes(text, message)));
    if (exact) return [exact];
    return SYMPTOMS.map((symptom) => ({ ...symptom, score: resemblance(symptom, query) }))
      .filter(({ score }) => score >= 0.6).sort((a, b) => b.score - a.score).slice(0, 4);
  }

  const link = (href, textContent) => Object.assign(document.createElement("a"), { href, textContent });

  function show(query, ...otherwise) {
    const list = document.createElement("ul");
    for (const { title, url } of matches(query)) {
      list.appendChild(document.createElement("li")).append(link(url, title));
    }
    if (list.children.length) box.replaceChildren("Known errors that match:", list);
    else box.replaceChildren(...(query.trim() ? otherwise : []));
  }

  const box = Object.assign(document.createElement("div"), { id: "symptom-matches", ariaLive: "polite" });
  const input = document.getElementById("pasted-error");
  if (input) {
    const update = () => show(
      input.value, "No known error matches. If it came from opening a file, drop that on the ",
      link("playground/inspector.html", "file inspector"), ". If not, ",
      link(`search.html?q=${encodeURIComponent(input.value.trim().split("\n").at(-1).slice(0, 200))}`, "search the site"), ".",
    );
    input.after(box);
    input.addEventListener("input", update);
    addEventListener("pageshow", () => setTimeout(update)); // after Back, the browser has refilled the box
  } else {
    document.getElementById("search-results").before(box);
    show(new URLSearchParams(location.search).get("q") ?? "");
  }
})();
