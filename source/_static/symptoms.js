// Match a pasted error against SYMPTOMS, the headings of the troubleshooting page.
(() => {
  const words = (text) => text.toLowerCase().match(/[a-z_]{2,}|(?<=operand )\d+/g) ?? [];
  // Neighbouring pairs, because common words alone match almost any long traceback.
  const pairs = (text) => words(text).map((word, i, all) => `${all[i - 1]} ${word}`).slice(1);

  const COMMON = new Set(["the", "is", "are", "after", "than", "far", "my"]);
  const SAME = new Map([["huge", "large"], ["big", "large"], ["spike", "jump"], ["spikes", "jump"]]);

  function score({ message, words: inWords }, query) {
    if (inWords) { // a fault that has no message is described in the reader's own words
      const stems = (text) => words(text).filter((word) => !COMMON.has(word))
        .map((word) => (SAME.get(word) ?? word).slice(0, 4));
      const [known, typed] = [stems(message), new Set(stems(query))];
      const shared = known.filter((stem) => typed.has(stem)).length;
      return { shared, score: shared >= 2 && typed.size < 10 ? 0.7 : 0 };
    }
    const [known, pasted] = [new Set(message.split("...").flatMap(pairs)), new Set(pairs(query))];
    const shared = [...known].filter((pair) => pasted.has(pair)).length;
    // The paste may be a whole traceback, or a few words of the message with a name of the reader's own.
    const ofPaste = shared >= 2 ? shared / Math.max(1, pasted.size - 2) : shared / Math.max(1, pasted.size);
    return { shared, score: Math.max(shared / Math.max(1, known.size), Math.min(1, ofPaste)) };
  }

  function matches(query) {
    const ranked = SYMPTOMS.map((symptom) => ({ ...symptom, ...score(symptom, query) }))
      .filter((symptom) => symptom.score >= 0.6)
      .sort((a, b) => b.score - a.score || b.shared - a.shared);
    // Messages of one kind share most of their words, so a complete match puts partial ones out.
    return ranked.filter((symptom) => symptom.score >= Math.min(ranked[0].score, 1) - 0.1).slice(0, 4);
  }

  function show(box, query, otherwise) {
    const list = document.createElement("ul");
    for (const { message, url } of matches(query)) {
      const link = Object.assign(document.createElement("a"), { href: url, textContent: message });
      list.appendChild(document.createElement("li")).append(link);
    }
    if (list.children.length) box.replaceChildren("Known errors that match:", list);
    else box.replaceChildren(...(query.trim() && otherwise ? [otherwise] : []));
  }

  const box = Object.assign(document.createElement("div"), { id: "symptom-matches", ariaLive: "polite" });
  const input = document.getElementById("pasted-error");
  if (input) {
    input.after(box);
    input.addEventListener("input", () => show(box, input.value, "No known error matches."));
  } else {
    document.getElementById("search-results").before(box);
    show(box, new URLSearchParams(location.search).get("q") ?? "");
  }
})();
