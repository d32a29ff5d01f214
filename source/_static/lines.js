// Give each line of code or output its own element, so that a phone can wrap it under its own indent.
const INDENT = /^(>>> |\.\.\. )? */;
const COLUMNS = /[^\s.,:] {2,}\S/;

for (const block of document.querySelectorAll(".bd-article .highlight pre")) {
  // No tag of the highlighter spans two lines, but one may close just after the line break.
  block.innerHTML = block.innerHTML.replace(/.*\n(<\/span>)?/g, '<span class="code-line">$&</span>');
  for (const line of block.querySelectorAll(".code-line")) {
    line.style.setProperty("--indent", `${line.textContent.match(INDENT)[0].length + 2}ch`);
    const isOutput = block.closest(".sphx-glr-script-out") || line.querySelector(".go");
    if (isOutput && COLUMNS.test(line.textContent)) line.classList.add("in-columns");
  }
  // A long call breaks after a bracket or before a dot, rather than in the middle of a name.
  for (const mark of block.querySelectorAll(".p, .o")) {
    const opensArguments = /\([[{]?$/.test(mark.textContent) && !mark.nextSibling?.textContent.startsWith(")");
    if (opensArguments) mark.after(document.createElement("wbr"));
    if (mark.textContent === ".") mark.before(document.createElement("wbr"));
  }
}
