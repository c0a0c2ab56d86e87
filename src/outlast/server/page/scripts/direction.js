// Beside right-to-left letters, a browser draws "12 - 34" as "34 - 12". So in data, each run of such words is isolated:
// it still reads from the right, and all else stays in the order in which the tool gets it. No character is added.
const RTL = String.raw`[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]`;
const RTL_WORD = String.raw`(?:(?=[\p{L}\p{M}])${RTL})+`;
const RTL_RUN = new RegExp(`(${RTL_WORD}(?: ${RTL_WORD})*|${RTL})`, "u");
// Prose is left alone, since a sentence in Hebrew or Arabic needs the browser's own order.
const DATA = ".arguments > *, code, .id, .outcome p, .body:not(.prose)";

function inOrder(text) {
  const isolated = (run) => Object.assign(document.createElement("bdi"), { textContent: run });
  return text.split(RTL_RUN).map((part, index) => (index % 2 ? isolated(part) : part));
}

function keepDataInOrder(fragment) {
  for (const node of $$(DATA, fragment).flatMap((element) => [...element.childNodes])) {
    if (node instanceof Text && RTL_RUN.test(node.data)) node.replaceWith(...inOrder(node.data));
  }
  return fragment;
}
