// Merging the server's HTML into the page. An element that is still wanted is kept, with its focus and what was typed.
const ARMING_MS = 700;
const sources = new WeakMap();

const parse = (html) => keepDataInOrder(Object.assign(document.createElement("template"), { innerHTML: html }).content);

// A button takes no click for a moment after it appears, since that click was aimed at something else.
function disarm(button, milliseconds = ARMING_MS) {
  button.ariaDisabled = "true";
  clearTimeout(button.arming);
  button.arming = setTimeout(() => (button.ariaDisabled = null), milliseconds);
}

// When a dialog closes or a card unfolds, the second tap of a pair lands on another button than the first.
const disarmAll = () => $$("[data-path]").forEach((button) => disarm(button));

function prepare(node) {
  if (!(node instanceof Element)) return node;
  sources.set(node, node.outerHTML);
  const all = (selector) => [...(node.matches(selector) ? [node] : []), ...$$(selector, node)];
  all("time").forEach(showTime);
  all("[data-path]").forEach((button) => disarm(button));
  return node;
}

function merge(old, fresh) {
  const source = fresh.outerHTML;
  if (sources.get(old) === source || old.isEqualNode(fresh)) return;
  sources.set(old, source);
  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name) && !["open", "style", "aria-disabled", "aria-busy"].includes(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  if (old.matches("time")) showTime(old);
  else if (old.dataset.list) mergeList(old, fresh);
  else mergeChildren(old, fresh);
}

function discard(element) {
  for (let above = element; above; above = above.parentElement) sources.delete(above);
  element.remove();
}

function mergeChildren(parent, fresh) {
  const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const old = new Map();
  for (const node of parent.children) old.set(keyOf(node), [...(old.get(keyOf(node)) ?? []), node]);
  const wanted = [...fresh.childNodes].map((node) => {
    const kept = old.get(keyOf(node))?.shift();
    if (kept) merge(kept, node);
    return kept ?? prepare(node);
  });
  const staying = new Set(wanted);
  for (const node of [...parent.childNodes]) if (!staying.has(node)) node.remove();
  // Moving an element would take the focus from it, so those that are in order stay where they are.
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const calendar = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "long", hourCycle: "h23" });

// Two units, since "1 h" would be far from the truth at 1 h 59 min.
function relative(seconds) {
  const minutes = Math.floor(Math.abs(seconds) / 60);
  if (!minutes) return seconds > 5 ? "in a moment" : "just now";
  const units = [[Math.floor(minutes / 1440), "d"], [Math.floor(minutes / 60) % 24, "h"], [minutes % 60, "min"]];
  const span = units.slice(units.findIndex(([count]) => count)).slice(0, 2).filter(([count]) => count).flat().join(" ");
  return seconds > 0 ? `in ${span}` : `${span} ago`;
}

function showTime(time) {
  const date = new Date(time.dateTime);
  time.title = calendar.format(date);
  if (time.matches(".ago")) time.textContent = relative((date - Date.now()) / 1000);
  else time.textContent = time.matches(".full") || date.toDateString() !== new Date().toDateString() ? time.title : clock.format(date);
}

setInterval(() => $$("time.ago").forEach(showTime), 20000);
