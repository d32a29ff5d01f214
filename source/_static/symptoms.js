// Match a pasted error against SYMPTOMS, the headings of the troubleshooting page.
(() => {
  const words = (text) => text.toLowerCase().match(/[a-z_]{2,}/g) ?? [];
  // Neighbouring pairs, because common words alone match almost any long traceback.
  const pairs = (text) => words(text).map((word, i, all) => `${all[i - 1]} ${word}`).slice(1);

  function matches(query) {
    const pasted = new Set(pairs(query));
    return SYMPTOMS.map((symptom) => {
      const known = new Set(symptom.message.split("...").flatMap(pairs));
      const shared = [...known].filter((pair) => pasted.has(pair)).length;
      // The paste may be a whole traceback, or only a few words of the message.
      return { ...symptom, shared, score: shared / Math.max(1, Math.min(known.size, pasted.size)) };
    })
      .filter((symptom) => symptom.score >= 0.6)
      .sort((a, b) => b.score - a.score || b.shared - a.shared)
      .slice(0, 4);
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
