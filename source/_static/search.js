// Answer the search page from Pagefind's index, in place of Sphinx's own search.
// Both want every word of a query on a page, and a question has words that its answer lacks. So each word is
// looked up alone, and a page's scores are added up.
(() => {
  if (location.protocol === "file:") return; // a browser fetches no index from a disk, so Sphinx's search stays

  const MOST_WORDS = 12;
  const MOST_RESULTS = 15;
  const FILLER = new Set(`a an and are as at be by can do does for from get got how i if in is it its me my of off on or
    should so that the this to use using want was what when where which why will with`.split(/\s+/));
  /** What readers call things, and what the site does. */
  const SAME = new Map(Object.entries({
    continue: "resume", restart: "resume", ram: "memory", vram: "memory", corrupt: "damaged", corrupted: "damaged",
    killed: "crash", fp16: "float16", half: "float16", bf16: "bfloat16", fp32: "float32", pth: "pt", mobile: "phone",
    multiple: "several", multi: "several", upload: "publish", compress: "smaller", reduce: "smaller",
  }));

  const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

  /** For each page with the word or its twin, the better of the two hits. */
  async function lookUp(pagefind, word) {
    const answers = await Promise.all([word, SAME.get(word)].filter(Boolean).map((each) => pagefind.search(each)));
    const hits = answers.flatMap(({ results }) => results).sort((a, b) => a.score - b.score);
    return [...new Map(hits.map((hit) => [hit.id, hit])).values()];
  }

  async function rank(query) {
    const pagefind = await import(new URL("pagefind/pagefind.js", location).href);
    const typed = [...new Set(query.toLowerCase().match(/[\p{L}\p{N}_]+/gu) ?? [])];
    const words = typed.filter((word) => !FILLER.has(word)).slice(0, MOST_WORDS);
    const pages = new Map();
    for (const word of words) {
      for (const hit of await lookUp(pagefind, word)) {
        const { score = 0, best = hit } = pages.get(hit.id) ?? {};
        pages.set(hit.id, { score: score + hit.score, best: hit.score > best.score ? hit : best });
      }
    }
    const top = [...pages.values()].sort((a, b) => b.score - a.score).slice(0, MOST_RESULTS);
    return Promise.all(top.map(({ best }) => best.data()));
  }

  function entry({ url, meta, excerpt, sub_results: sections }) {
    const item = element("li");
    item.append(element("a", { href: url, textContent: meta.title }));
    const [section] = sections.toSorted((a, b) => b.locations.length - a.locations.length);
    if (section && section.title !== meta.title) {
      item.append(" › ", element("a", { href: section.url, textContent: section.title }));
    }
    // Pagefind escapes the page's text, and adds only <mark>.
    item.append(element("p", { className: "context", innerHTML: section?.excerpt ?? excerpt }));
    return item;
  }

  Search.performSearch = async (query) => {
    const found = await rank(query);
    const list = element("ul", { className: "search" });
    list.append(...found.map(entry));
    const textContent = found.length ? "The best matches come first." : "No page has any of those words.";
    document.getElementById("search-results").append(element("p", { className: "search-summary", textContent }), list);
  };
})();
